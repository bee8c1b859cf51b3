"""A def for each way of reading and writing arrays that a schedule must handle, and random arguments for them."""

import numpy as np

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.ir.dtypes import dtype_of

# Sizes A, B, C, D are drawn from 1..19 (H and W from 9..19); K and L from 1..4; s, d and p from 1..3.
PROGRAM = tcdsl.define("""
def matmul(float(A, B) X, float(B, C) Z) -> (Y) { Y(a, c) +=! X(a, b) * Z(b, c) }
def min_plus(float(A, B) X, float(B, C) Z) -> (Y) { Y(a, c) min=! X(a, b) + Z(b, c) }
def halves(half(A, B) X, bfloat16(B, C) Z) -> (float(A, C) Y) { Y(a, c) +=! X(a, b) * Z(b, c) }
def integers(int8(A, B) X, int64(C, B) Z) -> (Y) { Y(a, c) +=! X(a, b) * Z(c, b) }
def triangle(float(A, A) X, float(A, C) Z) -> (Y) { Y(i, j) +=! k <= i ? X(i, k) * Z(k, j) : 0 }
def band(float(H, B) X, float(H, B) Z, int p) -> (float(H, p + 2) Y) {
  Y(t, r) +=! X(t, b) * Z(t - r, b) / sqrt(B) where if r <= t
}
def long_band(float(A, 40) X, float(40, B) Z, int s, int p) -> (float(40, B) Y) {
  Y(i, b) +=! X(0, k) * Z(k, b) where k in 0:40, if 0 <= s*i - k + p < 23
}
def long_triangle(float(21, 21) X, float(21, C) Z) -> (Y) { Y(i, j) max=! X(i, k) + Z(k, j) where if k >= i }
def shared_part(float(A, 40) X, float(40) V, float(9) F, int p) -> (float(A, 40) Y) {
  Y(a, x) +=! (X(a, x + k - p) ?? 1) / (abs(V(x + k - p) ?? 3) + 1) * F(k)
}
def lazy_part(float(A, 40) X, float(9) F) -> (float(A, 40) Y) {
  Y(a, x) +=! (x + k < 40 ? sqrt(X(a, x + k) * X(a, x + k)) : 5) * F(k)
}
def guarded_part(float(A, 40) X, float(9) F, int p) -> (float(A, 40) Y) {
  Y(a, x) +=! sqrt(abs(X(a, x - k + p)) * abs(X(a, x - k + p))) * F(k) where if 0 <= x - k + p < 40
}
def overlapped(float(101, B) X, float(B, C) Z) -> (Y) { Y(a, c) +=! X(a, b) * Z(b, c) }
def padded(float(A, H, W) X, float(B, A, K, L) F, int s, int p) -> (float(B, H / s, W / s) Y) {
  Y(b, y, x) +=! (X(a, s*y + i - p, s*x + j - p) ?? 0) * F(b, a, i, j)
}
def dilated(double(A, W) X, double(B, A, K) F, int s, int d, int p) -> (double(B, W) Y) {
  Y(b, x) +=! (X(a, s*x + d*k - p) ?? 2) * F(b, a, k)
}
def guarded(float(A, H, W) X, float(B, A, K, L) F, int p) -> (float(B, H, W) Y) {
  Y(b, y, x) +=! X(a, y - i + p, x - j) * F(b, a, i, j) where if 0 <= y - i + p < H && 0 <= x - j < W
}
def residues(float(A, H) X, float(A, B, K) F, int s, int d, int p) -> (float(B, s*H + 3) Y) {
  Y(b, x) +=! X(a, u / s) * F(a, b, k) where u = x + p - d*k, if u % s == 0 && 0 <= u / s < H
}
def spread(float(A, H, W) X, float(A, K, L) F, int s, int d) -> (float(s*H + d*K, s*W + L) Y) {
  Y(s*y + d*i, s*x + j) +=! X(a, y, x) * F(a, i, j)
}
def taps(float(A, B, H) X, float(A, C, W) G, int s, int p) -> (float(C, B, 3) Y) {
  Y(c, b, k) +=! G(a, c, x) * (X(a, b, s*x + k - p) ?? 0)
}
def max_pool(float(A, H, W) X, int s) -> (float(A, H / s, W / s) Y) {
  Y(a, y, x) max=! X(a, s*y + i - 1, s*x + j - 1) where i in 0:3, j in 0:3,
      if 0 <= s*y + i - 1 < H && 0 <= s*x + j - 1 < W
}
def adaptive(float(A, W) X, int p) -> (float(A, 4*p) Y) {
  Y(a, o) +=! X(a, k) / (hi - lo) where lo = o*W / (4*p), hi = ((o + 1)*W + 4*p - 1) / (4*p), k in lo:hi
}
def running(float(A, W) X) -> (Y) { Y(a, i) +=! X(a, k) where i in 0:W, k in 0:i+1 }
def turned(float(A, B, C) X, float(C, B, A) Z) -> (Y) { Y(b, a, c) = X(a, b, c) - Z(c, b, A - 1 - a) }
def upsample(float(A, W) X, int s) -> (float(A, s*W) Y) { Y(a, x) = X(a, x / s) }
def rolled(float(A, W) X, float(K) F) -> (float(A, W) Y) { Y(a, x) +=! X(a, (x + k) % W) * F(k) }
def stencil(float(H, W) X) -> (float(H, W) Y) {
  Y(y, x) = (X(y - 1, x) ?? 0) + (X(y, x + 1) ?? 1.5) - (x > y ? X(y, x - y) : y)
}
def diagonal(float(A, B) X) -> (float(A, A, B) Y) { Y(a, a, b) = X(a, b) }
def lookup(float(A, B) X, uint8(C) P) -> (Y) { Y(c, b) = X(P(c) % A, b) }
def scatter(float(C, B) X, uint8(C) P) -> (float(7, B) Y) { Y(P(c) % 7, b) +=! X(c, b) }
def filtered(float(A, B) X, float(B) V) -> (Y) { Y(a) *=! X(a, b) where if V(b) > 0 }
def normalised(float(A, W) X, float(W) G) -> (Y) {
  top(a) max=! X(a, w)
  Y(a, w) = exp(X(a, w) - top(a))
  sum(a) +=! Y(a, w)
  Y(a, w) = Y(a, w) / sum(a) * G(w)
}
def updated(float(H, B) X, float(B, W) Z) -> (Y) {
  Y(i, j) +=! X(i, b) * Z(b, j)
  Y(i, j) = max(Y(i, j), 0)
  Y(i, j) += X(i - 1, b) where i in 1:H, j in 2:W
  Y(i, 0) = Y(H - 1 - i, 1)
}
""")


def random_arguments(function, rng, specials):
    sizes = {name: rng.randint(1, 19) for name in "ABCD"} | {name: rng.randint(9, 19) for name in "HW"}
    sizes |= {name: rng.randint(1, 4) for name in "KL"}
    numbers = np.random.default_rng(rng.getrandbits(32))
    for parameter in routine_of(function).definition.parameters:
        if parameter.static:
            yield rng.randint(1, 3)
            continue
        shape = [sizes[size.name] if hasattr(size, "name") else size.value for size in parameter.shape]
        order = rng.sample(range(len(shape)), len(shape))
        # Small integers keep sums exact in any order.
        values = numbers.integers(-3, 4, [shape[axis] for axis in order]).astype(float)
        if specials and parameter.type.is_float:
            values.flat[rng.randrange(values.size)] = np.inf
        array = values.astype(np.int64 if parameter.type.is_integer else float).astype(dtype_of(parameter.type))
        array = array.transpose(np.argsort(order))
        yield array[..., ::-1] if rng.random() < 0.15 else array
