"""Defs that the tests of gradients and of tangents share. In PROGRAMS, a tuple stands for an array of that shape."""

import numpy as np

from tcdsl.ir.tensor.builtins import BUILTINS
from tests.support.defs import define

P = np.array([2, 0, 2, 1, 4], np.int32)
ONE = "def f(double(N) X) -> (Y) {{ {} }}"
TWO = "def f(double(N) X, double(K) W) -> (Y) {{ {} }}"
SQUARE = "def f(double(N, N) X) -> (Y) {{ {} }}"

ON_ONE = {
    "reverse": "Y(i) = X(N - 1 - i) * X(i)",
    "upsample": "Y(i) = X(i / 3) * i where i in 0:3*N",
    "tile": "Y(i) = sin(X(i % N)) * i where i in 0:2*N + 1",
    "roll": "Y(i) = X((i + 2) % N) * X(i)",
    "quotient_and_remainder": "Y(i) = X(i / 2 + i % 2) * X(i % 3) where i in 0:N",
    "nested_quotients": "Y(i) = X((i / 2 + 1) / 2) * X(i % 5 / 2) where i in 0:N",
    "negative_divisor": "Y(i) = X(i % -3 + 2) * X(i / -2 + 4) where i in 0:N",
    "reshape": "Y(i, j) = exp(X(3*i + j)) where j in 0:3",
    "clamp": "Y(i) = X(min(max(i - 2, 0), N - 1)) * i where i in 0:N + 4",
    "reflect": "Y(i) = exp(X(abs(i - 2))) where i in 0:N",
    "squares_under_data": "Y(i) = X(i) > 5 || i < 3 ? X(i*i) * X(i) : 0 where i in 0:N",
    "product_of_indices": "Y(i) +=! sin(X(i*k)) where i in 0:3, k in 0:3",
    "constant_subscripts": "Y(i) = X(0) * X(i) + X(N - 1) * X(2)",
    "cumulative_sum": "Y(i) +=! X(k) * X(i) where i in 0:N, k in 0:i + 1",
    "shrinking_window": "Y(i) +=! X(i + k) * X(k) where i in 0:N, k in 0:N - i",
    "range_divides_by_index": "Y +=! X(i) * X(k) where i in 1:N, k in 0:N / i",
    "negative_start": "Y(i) +=! (X(i + k) ?? 0) * X(i) * k where k in -2:3",
    "idle_index": "Y(i) +=! X(i) * X(i) + k where k in 1:4",
    "idle_empty_index": "Y(i) +=! X(i) * X(i) + k where k in 4:1",
    "idle_dependent_index": "Y(i) +=! X(i) * X(i) + k where k in 2:i",
    "default_from_tensor": "Y(i) = (X(2*i - 3) ?? (X(i) * X(0))) * X(i) where i in 0:N",
    "nested_arms": "Y(i) = X(i) > 0 ? (i % 2 == 0 ? t * t : sin(t)) : i < 3 ? t : 1 where t = exp(X(i))",
    "shared_between_conditions": "Y(i) = (i < 3 ? t : 0) + (X(i) < 0 ? t * t : 1) where t = cos(X(i))",
    "many_arms": """Y(i) = i < 1 ? t : i < 2 ? 2*t : i < 3 ? t*t : i < 4 ? -t : i < 5 ? t/3 : 0
        where t = sqrt(5 - i + X(i)/4), i in 0:N""",
    "disjunction": "Y(i) = i < 1 || i > N - 2 ? X(i) : X(i - 1) * X(i + 1) where i in 0:N",
    "float_remainder": "Y(i) = (5 * X(i)) % X(N - 1 - i) + X(i) / X(0) where i in 0:3",
    "partial_first_write": "Y(i) = X(i) * X(i - 1) where i in 2:N",
    "partial_update": "Y(i) = X(i) * X(i)  Y(i) = Y(i - 1) * Y(i) where i in 1:N - 1",
    "guarded_update": "Y(i) = sin(X(i))  Y(i) = Y(i) * X(i) where if X(i) > 0",
    "strided_update": "Y(i) = sin(X(i))  Y(2*i) = Y(i) * X(i) where i in 0:3",
    "element_update": "Y(i) = sin(X(i))  Y(0) = Y(1) * Y(0)  Y(2) *= X(3)  Y(1) max= X(0)",
    "sum_onto": "Y(i) = sin(X(i))  Y(i) += Y(k) * X(i) where i in 1:4",
    "product_onto": "Y(i) = sin(X(i))  Y(i) *= X(i + k) where i in 0:3, k in 0:2",
    "min_onto": "Y(i) = sin(X(i))  Y(i) min= X(i + k) * X(k) where i in 0:5, k in 0:2",
    "pointwise_updates": "Y(i) = X(i)  Y(i) *= X(i)  Y(i) += X(0)  Y(i) max= sin(X(i)) where i in 0:4",
    "reset": "Y(i) = X(i) * X(i)  Y(i) +=! Y(i + k) * X(k) where i in 0:3, k in 0:2",
    "softmax": "t max=! X(i)  Y(i) = exp(X(i) - t)  t +=! Y(i)  Y(i) = Y(i) / t",
    "integer_versions": "C(i) = 1 where i in 0:N  C(i) += 2 where i in 1:3  Y(i) = X(C(i)) * C(i) * X(i)",
    "cumulative_max": "Y(i) max=! X(k) * X(k) where i in 0:N, k in 0:i + 1",
    "cumulative_product": "Y(i) *=! X(k) where i in 0:N, k in 0:i",
    "guarded_product": "Y(i) *=! sin(X(i + k)) where i in 0:N, k in -1:2, if 0 <= i + k < N",
    "scattered_product": "double(3) T  T(i % 3) *=! X(i)  Y(i) = T(i) * X(i) where i in 0:3",
    "scattered_min": "double(4) T  T(i / 2) min=! X(i)  Y(i) = exp(T(i))",
    "padded_max": "Y(i) max=! X(2*i + k - 1) ?? -inf where i in 0:4, k in 0:3",
}
PROGRAMS = {
    **{name: (ONE.format(body), [(7,)]) for name, body in ON_ONE.items()},
    "flipped": (TWO.format("Y(i) +=! X(i + K - 1 - k) * W(k)"), [(7,), (3,)]),
    "backward_stride": (TWO.format("Y(i) +=! X(N - 1 - 2*i - k) * W(k)"), [(8,), (3,)]),
    "transposed_by_guard": (
        TWO.format("Y(i) +=! X((i - k)/2) * W(k) where i in 0:9, if (i - k) % 2 == 0 && 0 <= (i - k)/2 < N"),
        [(4,), (3,)],
    ),
    "rows_of_a_size": (TWO.format("Y(i) +=! X(i*K + k) * W(k) where i in 0:N / K"), [(7,), (3,)]),
    "size_as_stride": (TWO.format("Y(i) +=! X(i*K + k) * X(k) where i in 0:2, k in 0:2"), [(7,), (0,)]),
    "dilation": (TWO.format("Y(i) max=! X(i + k) + W(k)"), [(7,), (3,)]),
    "empty_taps": (TWO.format("Y(i) +=! sqrt(0 * X(i)) + W(k)"), [(3,), (0,)]),
    "shared_factor": (TWO.format("Y(i) +=! sin(X(i)) / X(0) * W(k) * cos(W(k) * W(0)) where if i > 0"), [(4,), (3,)]),
    "factor_twice": (TWO.format("Y(i) +=! t * max(t * W(k), 0) where t = X(i) / X(0)"), [(4,), (3,)]),
    "factor_in_subscript": (TWO.format("Y(i) +=! t * W(k) * X(int(abs(t))) where t = X(i) * X(0)"), [(4,), (3,)]),
    "factor_of_no_terms": (TWO.format("Y(i) +=! sqrt(0 * X(i) * X(0)) * W(k)"), [(3,), (0,)]),
    "stored_in_part": (TWO.format("T(i) = i > 1 ? exp(X(i)) : 0  Y(i) = T(i) * exp(X(i)) * W(0)"), [(4,), (1,)]),
    "unused_input": (TWO.format("Y(i) = X(i) * X(i)"), [(3,), (2,)]),
    "diagonal": (SQUARE.format("Y(i) = X(i, i) * X(i, N - 1 - i)"), [(4, 4)]),
    "skew": (SQUARE.format("Y(i, j) = exp(X(i + j, i - j + 1)) where i in 0:2, j in 0:2"), [(4, 4)]),
    "triangle": (SQUARE.format("Y(i, j) +=! k <= i ? X(i, k) * X(k, j) : 0"), [(4, 4)]),
    "flatten": (SQUARE.format("Y(i) = exp(X(i / N, i % N)) where i in 0:N*N"), [(3, 3)]),
    "same_sum_twice": (SQUARE.format("Y +=! sin(X(i + k, i + k)) * k where i in 0:2, k in 0:3"), [(4, 4)]),
    "diagonal_write": (SQUARE.format("Y(i, j) = X(i, j)  Y(i, i) = Y(i, 0) * X(0, i)"), [(3, 3)]),
    "three_digits": (
        "def f(double(L) X, double(A, B, C) W) -> (Y) { Y(a, b, c) = X((a*B + b)*C + c) * W(a, b, c) }",
        [(25,), (2, 3, 4)],
    ),
    "convolution": (
        """def f(double(C, L) X, double(M, C, K) W, double(M) B, int s, int p, int d)
               -> (double(M, (L + 2*p - d*(K - 1) - 1)/s + 1) Y) {
             Y(m, i) +=! (X(c, s*i + d*k - p) ?? 0) * W(m, c, k)
             Y(m, i) = tanh(Y(m, i) + B(m))
           }""",
        [(2, 11), (2, 2, 3), (2,), 3, 2, 2],
    ),
    "transposed_convolution": (
        """def f(double(N) X, double(K) W, int s, int p) -> (double(s*(N - 1) + K - 2*p) Y) {
             Y(s*i + k - p) +=! X(i) * W(k) where if 0 <= s*i + k - p < Y.0
           }""",
        [(4,), (3,), 2, 1],
    ),
    "adaptive_max": (
        """def f(double(N) X, int M) -> (double(M) Y) {
             Y(o) max=! X(k) * X(k) where k in o*N / M:((o + 1)*N + M - 1) / M
           }""",
        [(7,), 3],
    ),
    "adaptive_product": (
        "def f(double(N) X, int M) -> (double(M) Y) { Y(o) *=! X(k) where k in o*N / M:(o + 1)*N / M }",
        [(7,), 3],
    ),
    "lookup": (
        "def f(double(V, D) E, int(N) P) -> (Y) { Y(i, d) +=! E(P(i), d + k) * E(i, k) where i in 0:N, k in 0:2 }",
        [(5, 3), P],
    ),
    "padded_lookup": ("def f(double(V) E, int(N) P) -> (Y) { Y(i) = exp(E(P(i) - 1) ?? 0) }", [(3,), P]),
    "scatter": ("def f(double(N) X, int(N) P) -> (double(6) Y) { Y(P(i)) +=! X(i) * X(i) }", [(5,), P]),
    "scatter_max": (
        "def f(double(N) X, int(N) P) -> (Y) { Y(i) = X(i) / 2  Y(P(i)) max= X(i) * X(i) }",
        [(5,), P],
    ),
    "outputs_that_feed_outputs": (
        "def f(double(N) X, double a) -> (Y, C, Z) { Y(i) = a * X(i)  C +=! X(i) > 0  Z +=! Y(i) * Y(i) * C }",
        [(4,), ()],
    ),
    "calls": (
        """def g(num(N) A, num a) -> (B) { B(i) = sin(a * A(i)) }
           def f(num(N) X, num a) -> (Y) { T = g(X, a)  Y = g(T, 2.0) }""",
        [(4,), ()],
    ),
    "names_in_the_way": (
        """def f(double(cos) X, double(cos) d_X, double t1) -> (Y) {
             d_Y(isnan) = sin(X(isnan)) * d_X(isnan)
             Y max=! d_Y(isnan) * t1
           }""",
        [(4,), (4,), ()],
    ),
}

TWO_WAYS = """def f(float(N) A, float(N) B, int(N) P) -> (Y, Z, C) {
  Costly(i) = exp(B(i))
  Y(i) = A(i) * A(i)
  Z(i) = Costly(i) * A(i)
  C(i) = P(i)
}"""


def lets(count, rule):
    return ", ".join(["x0 = X(i)", *(f"x{n + 1} = {rule.format(x=f'x{n}', n=n)}" for n in range(count))])


LONG = {
    "sum": lambda n: "Y(i) = " + " + ".join(f"X(i + {k})" for k in range(n)),
    "function_of_a_sum": lambda n: "Y(i) = sin(" + " + ".join(f"X(i + {k})" for k in range(n)) + ")",
    "product": lambda n: "Y(i) = " + " * ".join(f"X(i + {k})" for k in range(n)),
    "arms": lambda n: "Y(i) = " + "".join(f"X(i) < {k / 40 - 1} ? sin(X(i) * {k}) : " for k in range(n)) + "0",
    "statements": lambda n: "Y(i) = X(i)" + "  Y(i) = sin(Y(i)) * X(i)" * n,
    "shared_lets": lambda n: f"Y(i) = x{n} where " + lets(n, "sin({x}) * cos({x}) + 0.1"),
    "branching_lets": lambda n: f"Y(i) = x{n} where " + lets(n, "({x} > 0.3 ? sin({x}) : 0) + max({x} / 9, 0.01)"),
}

OF_PARTS = {"complex", "real", "imag", "conj", "angle"}  # tests/end_to_end/test_complex.py has these
FLOAT_BUILTINS = {name: row for name, row in BUILTINS.items() if name not in {"random", "polygamma", *OF_PARTS}}
# The builtins that are tried only on positive numbers.
POSITIVE = {"erfcinv", "log", "log10", "log2", "normcdfinv", "pow", "rsqrt", "sqrt", "y0", "y1"}


def elementwise(expression, names="XY"):
    parameters = ", ".join(f"double(N) {name}" for name in names)
    lets = ", ".join(f"{name.lower()} = {name}(i)" for name in names)
    return define(f"def f({parameters}) -> (double(N) R) {{ R(i) = {expression} where {lets} }}")
