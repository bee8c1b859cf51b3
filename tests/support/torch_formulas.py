"""Defs that the tests of PyTorch's modes share, and how their gradients are compared with PyTorch's."""

import torch
from torch.testing import assert_close

import tcdsl

PROGRAM = tcdsl.define("""
def layer(num(N, K) X, num(K) W, num a = 1, int s = 1) -> (Y) {
  T(i) +=! X(i, k) * W(k)
  Y(i) +=! a * sin(T(i)) * r where r in s:s + 1  # a range makes s static
}
def product(num(N, K) X, num(K) W) -> (Y) { Y(i) +=! X(i, k) * W(k) }
def several(num(N) X) -> (A, B, P) { A(i) = X(i) * X(i)  B(i) = sqrt(X(i))  P(i) = X(i) > 1 }
def twice(num(N, M, K) X) -> (num(N, M, K) Y) { Y(i, j, k) = X(i, j, k) + X(i, j, k) }
def pick(num(N) X, int64(M) P) -> (Y) { Y(i) = X(P(i)) }
def tally(int(N) P, int B) -> (int(B) H) { H(P(i)) += 1 }
def reverse(float(N) X) -> (Y) { Y(i) = X(N - 1 - i) }
""")


def layer(x, w, a=1, s=1):
    return a * (x @ w).sin() * s


def randn(*shape, dtype=torch.float64, grad=True):
    return torch.randn(shape, dtype=dtype, requires_grad=grad)


def assert_same_gradients(ours, theirs, inputs, orders=1):
    for _ in range(orders):
        assert_close(ours, theirs)
        seed = torch.randn_like(theirs)
        ours, theirs = (
            torch.cat([g.flatten() for g in torch.autograd.grad(y, inputs, seed, create_graph=True)])
            for y in (ours, theirs)
        )
    assert_close(ours, theirs)
