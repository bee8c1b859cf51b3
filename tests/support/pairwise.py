"""Formulas with a large pairwise temporary, and the kernels that their derivatives run.

kernel, shapes = form("chamfer", "grad", N=9, M=7, D=3)      a Function, and the shape and type of each argument
"""

import numpy as np

import tcdsl
from tcdsl.api.function import function_of, routine_of
from tcdsl.arith.sizes import evaluate
from tcdsl.driver.split import split

FORMULAS = tcdsl.define("""
def attention(float(N, D) Q, float(M, D) K, float(M, D) V) -> (Y) {
  S(i, j) +=! Q(i, d) * K(j, d)
  top(i) max=! S(i, j)
  E(i, j) = exp(S(i, j) - top(i))
  t(i) +=! E(i, j)
  Y(i, d) +=! E(i, j) / t(i) * V(j, d)
}
def heads(float(B, N, D) Q, float(B, M, D) K, float(B, M, D) V) -> (Y) {
  S(b, i, j) +=! Q(b, i, d) * K(b, j, d)
  top(b, i) max=! S(b, i, j)
  E(b, i, j) = exp(S(b, i, j) - top(b, i))
  t(b, i) +=! E(b, i, j)
  Y(b, i, d) +=! E(b, i, j) / t(b, i) * V(b, j, d)
}
def cross_entropy(float(N, D) X, float(M, D) W, int(N) T) -> (L) {
  Z(n, v) +=! X(n, d) * W(v, d)
  top(n) max=! Z(n, v)
  s(n) +=! exp(Z(n, v) - top(n))
  L +=! (log(s(n)) + top(n) - Z(n, T(n))) / N
}
def biased_cross_entropy(float(N, D) X, float(M, D) W, float(M) Bias, int(N) T) -> (L) {
  Z(n, v) +=! X(n, d) * W(v, d)
  Z(n, v) += Bias(v)
  s(n) logsumexp=! Z(n, v)
  L +=! (s(n) - Z(n, T(n))) / N
}
def one_hot_cross_entropy(float(N, D) X, float(M, D) W, int(N) T) -> (L) {
  Z(n, v) +=! X(n, d) * W(v, d)
  s(n) logsumexp=! Z(n, v)
  p(n) +=! v == T(n) ? Z(n, v) : 0
  L(n) = s(n) - p(n)
}
def chamfer(float(N, D) X, float(M, D) Z) -> (L) {
  S(i, j) +=! (X(i, d) - Z(j, d)) * (X(i, d) - Z(j, d))
  a(i) min=! S(i, j)
  b(j) min=! S(i, j)
  L +=! a(i) / N
  L += b(j) / M
}
def one_way_chamfer(float(N, D) X, float(M, D) Z) -> (L) {
  S(i, j) +=! (X(i, d) - Z(j, d)) * (X(i, d) - Z(j, d))
  a(i) min=! S(i, j)
  L +=! a(i) / N
}
def batched_chamfer(float(B, N, D) X, float(B, M, D) Z) -> (L) {
  S(b, i, j) +=! (X(b, i, d) - Z(b, j, d)) * (X(b, i, d) - Z(b, j, d))
  p(b, i) min=! S(b, i, j)
  q(b, j) min=! S(b, i, j)
  L(b) +=! p(b, i) / N
  L(b) += q(b, j) / M
}
def gaussian_sum(float(N, D) X, float(M, D) Z, float(M) V) -> (Y) {
  S(i, j) +=! (X(i, d) - Z(j, d)) * (X(i, d) - Z(j, d))
  Y(i) +=! exp(-S(i, j) / D) * V(j)
}
def clip(float(N, D) X, float(N, D) Z, float t) -> (L) {
  S(i, j) +=! X(i, d) * Z(j, d) * t
  a(i) logsumexp=! S(i, j)
  b(j) logsumexp=! S(i, j)
  L +=! (a(i) + b(i) - 2*S(i, i)) / N
}
def sinkhorn(float(N, D) X, float(M, D) Z) -> (f, g) {
  C(i, j) +=! -(X(i, d) - Z(j, d)) * (X(i, d) - Z(j, d))
  f1(i) logsumexp=! C(i, j)
  g1(j) logsumexp=! C(i, j) - f1(i)
  f(i) logsumexp=! C(i, j) - g1(j)
  g(j) logsumexp=! C(i, j) - f(i)
}
def sinkhorn_loop(float(N, D) X, float(M, D) Z) -> (float(N) f, float(M) g) {
  C(i, j) +=! -(X(i, d) - Z(j, d)) * (X(i, d) - Z(j, d))
  g(j) = 0
  f(i) = 0
  for t in 0:5 {
    f(i) logsumexp=! C(i, j) - g(j)
    g(j) logsumexp=! C(i, j) - f(i)
  }
}
def dual_softmax(float(N, D) X, float(M, D) Z) -> (Y) {
  S(i, j) +=! X(i, d) * Z(j, d)
  a(i) logsumexp=! S(i, j)
  b(j) logsumexp=! S(i, j)
  P(i, j) = exp(2*S(i, j) - a(i) - b(j))
  Y(i, d) +=! P(i, j) * Z(j, d)
}
def mmd(float(N, D) X, float(M, D) Z) -> (L) {
  A(i, j) +=! (X(i, d) - X(j, d)) * (X(i, d) - X(j, d))
  B(i, j) +=! (Z(i, d) - Z(j, d)) * (Z(i, d) - Z(j, d))
  C(i, j) +=! (X(i, d) - Z(j, d)) * (X(i, d) - Z(j, d))
  L +=! exp(-A(i, j) / D) / N/N
  L += exp(-B(i, j) / D) / M/M
  L += -2*exp(-C(i, j) / D) / N/M
}
def n_body(float(N, D) X, float(N) W) -> (F) {
  R(i, j, d) = X(j, d) - X(i, d)
  r2(i, j) +=! R(i, j, d) * R(i, j, d)
  F(i, d) +=! W(j) * R(i, j, d) * rsqrt(r2(i, j) + 0.1) / (r2(i, j) + 0.1)
}
def soft_kmeans(float(N, D) X, float(M, D) C) -> (Y) {
  S(i, j) +=! -(X(i, d) - C(j, d)) * (X(i, d) - C(j, d))
  l(i) logsumexp=! S(i, j)
  P(i, j) = exp(S(i, j) - l(i))
  w(j) +=! P(i, j)
  Y(j, d) +=! P(i, j) * X(i, d) / (w(j) + 0.01)
}
def hard_kmeans(float(N, D) X, float(M, D) C) -> (float(M, D) Y, L) {
  S(i, j) +=! (X(i, d) - C(j, d)) * (X(i, d) - C(j, d))
  a(i) argmin=! S(i, j)
  Y(a(i), d) +=! X(i, d)
  L +=! S(i, a(i))
}
def pairwise_mlp(float(N, D) X, float(M, D) Z, float(D, D) W, float(D) U) -> (Y) {
  H(i, j, h) +=! tanh(X(i, d) + Z(j, d)) * W(d, h)
  S(i, j) +=! max(H(i, j, h), 0) * U(h)
  l(i) logsumexp=! S(i, j)
  Y(i, d) +=! exp(S(i, j) - l(i)) * Z(j, d)
}
def centred_gram(float(N, D) X, float(N, D) Z) -> (L) {
  A(i, j) +=! X(i, d) * X(j, d)
  B(i, j) +=! Z(i, d) * Z(j, d)
  K(i, j) = exp(A(i, j) / D)
  r(i) +=! K(i, j) / N
  m +=! r(i) / N
  L +=! (K(i, j) - r(i) - r(j) + m) * tanh(B(i, j))
}
def symmetrised(float(N, D) X, float(N, D) Z) -> (Y) {
  S(i, j) +=! X(i, d) * Z(j, d)
  Y(i) +=! tanh(S(i, j) + S(j, i))
}
def causal(float(N, D) Q, float(N, D) K, float(N, D) V) -> (Y) {
  float(N, N) S
  S(i, j) +=! Q(i, d) * K(j, d) where if j <= i
  l(i) logsumexp=! S(i, j) where if j <= i
  Y(i, d) +=! exp(S(i, j) - l(i)) * V(j, d) where if j <= i
}
def scalar_pairs(float(N) X, float(M) Z) -> (L) {
  P(i, j) = sigmoid(X(i) - Z(j))
  a(i) +=! P(i, j)
  b(j) +=! P(i, j) / a(i)
  L +=! P(i, j) * b(j) * a(i)
}
def contrastive(float(N, D) X) -> (L) {
  S(i, j) +=! X(i, d) * X(j, d)
  S(i, i) = -inf
  l(i) logsumexp=! S(i, j)
  L +=! l(i) - S(i, (i + 1) % N)
}
def recall(float(N, D) X, float(N, D) Z, float t) -> (rank, L) {
  S(i, j) +=! X(i, d) * Z(j, d) * t
  rank(i) +=! S(i, j) >= S(i, i) ? 1.0 : 0
  best(j) max=! S(i, j)
  L +=! S(i, j) == best(j) ? S(i, j) : 0
}
def smoothness(float(N, D) X, float(M, D) Z) -> (Y) {
  S(i, j) +=! X(i, d) * Z(j, d)
  top(j) logsumexp=! S(i, j)
  Y(j) +=! tanh((S(i + 1, j) ?? 0.5) - S(i, j) + (S(i, j - 1) ?? 0) - top(j)) where i in 0:N, j in 0:M
}
def histogram(float(N, D) X, float(M, D) Z) -> (float(8) H) {
  S(i, j) +=! abs(X(i, d) - Z(j, d))
  H(min(int(S(i, j)), 7)) +=! S(i, j)
}
""")
FORMS = ["forward", "grad", "jvp", "saving", "pullback", "second"]


def form(name, kind, wrap=lambda function: function, **sizes):
    """`wrap` changes the formula before it is derived."""
    function = wrap(FORMULAS[name])
    parameters = routine_of(function).definition.parameters
    inputs = [(tuple(sizes[size.name] for size in p.shape), p.type.value) for p in parameters]
    if kind == "jvp":
        return tcdsl.jvp(function), inputs + [(shape, type) for shape, type in inputs if type == "float32"]
    if kind in ("saving", "pullback"):
        parts = split(routine_of(function), [shape for shape, _ in inputs])
        results = outputs_of(forward := function_of(parts.forward), inputs)
        taken = [results[position] for position in (*parts.saved, *parts.seeded)]
        return (forward, inputs) if kind == "saving" else (function_of(parts.backward), inputs + taken)
    for _ in range(["forward", "grad", "second"].index(kind)):
        function, inputs = tcdsl.grad(function), inputs + outputs_of(function, inputs)
    return function, inputs


def outputs_of(function, inputs):
    definition = routine_of(function).definition
    pairs = (zip(p.shape, shape, strict=True) for p, (shape, _) in zip(definition.parameters, inputs, strict=True))
    sizes = {size.name: value for sides in pairs for size, value in sides if hasattr(size, "name")}
    tensors = [definition.tensors[name] for name in definition.outputs]
    return [(tuple(int(evaluate(size, sizes)) for size in t.shape), t.type.value) for t in tensors]


def bytes_of(arrays):
    return sum(int(np.prod(shape)) * np.dtype(type).itemsize for shape, type in arrays)


def random_arguments(inputs, classes, numbers):
    """Integers are below `classes`."""
    return [
        np.asarray(
            numbers.standard_normal(shape) / 2 if type == "float32" else numbers.integers(0, classes, shape), type
        )
        for shape, type in inputs
    ]
