"""Defs with loops, one for each way in which the backward pass can find a value or pass a gradient on.

All take X of the shape (T, N), W of (N, N) and P of (T, N), whose elements are from 0 to N - 1.
"""

from tests.support.defs import define
from tests.support.differences import arguments

STATE, HISTORY, SQUARE = "num(N) Y", "num(T, N) Y", "num(N, N) Y"
START = "Y(i) = X(0, i)"
DOMINANT = "Y(i, j) = W(i, j) + (i == j ? 9 : 0)"

# The outputs and the body of each.
LOOPS = {
    # Elements that are written once
    "filter": (HISTORY, "for t in 0:T { Y(t, i) = W(0, i) * (Y(t - 1, i) ?? 0) + X(t, i) }"),
    "backwards": (HISTORY, "for t in reversed(0:T) { Y(t, i) = tanh((Y(t + 1, i) ?? 1) * X(t, i)) }"),
    "first row apart": (HISTORY, "Y(0, i) = X(0, i)  for t in 1:T { Y(t, i) +=! W(i, k) * sin(Y(t - 1, k)) }"),
    "taps": (HISTORY, "for t in 0:T { S(i) +=! W(k, i) * (Y(t - k - 1, i) ?? 0)  Y(t, i) = sin(S(i)) + X(t, i) }"),
    "all earlier": (HISTORY, "for t in 0:T { S(i) +=! sin(Y(k, i)) where k in 0:t  Y(t, i) = S(i) * X(t, i) + 1 }"),
    "gates": (
        HISTORY,
        """for t in 0:T {
          G(g, i) +=! W(i, k) * (Y(t - 1, k) ?? 0) * (g + 1) where g in 0:2
          Keep(i) = sigmoid(G(0, i) + X(t, i))
          Y(t, i) = Keep(i) * (Y(t - 1, i) ?? 1) + tanh(G(1, i))
        }""",
    ),
    "table": (
        "num Y",
        """num(T + 1, N + 1) R
        R(i, j) = i + j == 0 ? 0 : inf
        for i in 1:T + 1 { for j in 1:N + 1 {
          R(i, j) = X(i - 1, j - 1) - logaddexp(logaddexp(-R(i - 1, j), -R(i, j - 1)), -R(i - 1, j - 1))
        } }
        Y = R(T, N)""",
    ),
    "looked up": (HISTORY, "for t in 0:T { Y(t, i) = sin(Y(t - 1, P(t, i)) ?? 1) * X(t, i) }"),
    "two loops": (
        HISTORY,
        """num(T, N) H
        for t in 0:T { H(t, i) = cos(H(t - 1, i) ?? 0) * X(t, i) }
        for t in reversed(0:T) { Y(t, i) = H(t, i) * (Y(t + 1, i) ?? 1) + H(T - 1 - t, 0) }""",
    ),
    "two stores": (
        "num(2*T, N) Y",
        "for t in 0:T { Y(2*t, i) = X(t, i) * (Y(2*t - 1, i) ?? 1)  Y(2*t + 1, i) = sin(Y(2*t, N - 1 - i)) }",
    ),
    "not yet written": (HISTORY, "for t in 0:T { Y(t, i) = X(t, i) * cos(Y(T - 1 - t, i)) + Y(t, 0) }"),
    "in place": (HISTORY, "Y(t, i) = X(t, i)  for t in 1:T { Y(t, i) += W(0, i) * sin(Y(t - 1, i)) }"),
    "history of logsumexp": (
        HISTORY,
        "Y(0, i) = X(0, i)  for t in 1:T { Y(t, i) logsumexp=! Y(t - 1, k) + W(k, i) + X(t, i) }",
    ),
    "history of maxima": (HISTORY, "Y(0, i) = X(0, i)  for t in 1:T { Y(t, i) max=! Y(t - 1, k) * W(k, i) + X(t, i) }"),
    # State
    "state": (STATE, f"{START}  for t in 1:T {{ Y(i) = sin(Y(i)) * X(t, i) + W(0, 0) * Y(i) }}"),
    "no turns": (STATE, f"{START}  for t in T:2 {{ Y(i) = Y(i) * W(t, i) }}"),
    "ring": (STATE, f"{START}  for t in 0:T {{ Y(i) = Y((i + 1) % N) * W(0, i) + sin(Y((i - 1) % N)) }}"),
    "interior": (
        STATE,
        f"{START}  for t in 0:T {{ Y(i) = Y(i - 1) * sin(Y(i + 1)) where i in 1:N - 1  Y(0) = X(t, 0) }}",
    ),
    "leapfrog": (
        f"{STATE}, num(N) V",
        f"{START}  for t in 0:T {{ V(i) = V(i) + sin(Y(i)) * W(0, i)  Y(i) += V(i) * (V(i + 1) ?? 1) / 4 }}",
    ),
    "swap": (
        f"{STATE}, num(N) V",
        f"{START}  V(i) = X(1, i)  for t in 0:T {{ S(i) = 2 * V(i)  V(i) = sin(V(i)) + Y(i)  Y(i) = S(i) }}",
    ),
    "state read at both ends": (
        HISTORY,
        "num(N) H  for t in reversed(0:T) { H(i) = H(i) * X(t, i) + 1  Y(t, i) +=! H(k) * W(k, i) }",
    ),
    "matrix state": (STATE, f"{START}  for t in 0:T {{ Y(i) +=! W(i, k) * tanh(Y(k)) }}"),
    "chain": (STATE, f"{START}  for t in 1:T {{ Y(i) logsumexp=! Y(k) + W(k, i) + X(t, i) }}"),
    "running total": ("num Y", "num(N) H  Y = 0  for t in 0:T { H(i) = cos(H(i) + X(t, i))  Y += H(i) * H(i) }"),
    "guarded by itself": (STATE, f"{START}  for t in 1:T {{ Y(i) = Y(i) * X(t, i) - Y(0) where if Y(i) > 0 }}"),
    "permuted": (STATE, f"{START}  for t in 0:T {{ Y(i) = sin(Y(P(t, i))) + X(t, i) }}"),
    "every reduction": (
        STATE,
        f"""{START}  for t in 1:T {{
          Y(i) max= X(t, k) * W(i, k) - 1  Y(i) *= cos(Y(k) / 4)  Y(i) logsumexp= Y(k) * W(k, i)  Y(i) min= X(t, i) + 2
        }}""",
    ),
    "product assigns": (STATE, f"{START}  for t in 1:T {{ Y(i) *=! cos(Y(k)) + X(t, k) where if i != t && k <= i }}"),
    "after the loop": (STATE, f"{START}  for t in 0:T {{ Y(i) *= X(t, i) }}  Y(i) +=! sin(Y(k)) where k in 0:i"),
    # Scatters, and integers that change
    "scatter": (STATE, f"{START}  for t in 0:T {{ Y(P(t, i)) += sin(Y(i)) * X(t, i) }}"),
    "scatter of lookups": (STATE, f"{START}  for t in 0:T {{ Y(P(t, i)) += sin(Y(P(0, i))) where i in 0:2 }}"),
    "scatter of maxima": (STATE, f"{START}  for t in 1:T {{ Y(P(t, i)) max= sin(Y(i)) + X(t, i) }}"),
    "pointer": (
        STATE,
        f"int At  At = 0  {START}  for t in 0:T {{ Y(At) = sin(Y(At)) * X(t, At) + Y(0)  At = P(t, At) }}",
    ),
    "pointers that move themselves": (
        STATE,
        f"Q(i) = P(0, i)  {START}  for t in 0:T {{ Y(Q(1)) = Y(Q(0)) * sin(Y(Q(2)))  Q(Q(0)) = P(t, Q(1)) }}",
    ),
    "pivot": (STATE, f"{START}  for t in 0:T {{ Best argmax=! Y(i)  Y(Best) = sin(Y(Best)) * X(t, Best) - 1 }}"),
    "ranges from data": (
        STATE,
        f"{START}  for t in 0:T {{ Y(i) += sin(Y(k)) * W(i, k) where k in P(0, i):P(t, i) + 1 }}",
    ),
    "multiples": (STATE, f"{START}  for p in 1:N {{ Y(p*m) = sin(Y(p*m)) * Y(p) where m in 2:(N - 1)/p + 1 }}"),
    "scatter over a range from data": (
        STATE,
        f"{START}  for t in 0:T {{ Y(min(k + 1, N - 1)) += sin(Y(0) * Y(N - 1)) * X(t, 0) where k in 0:P(t, 0) + 2 }}",
    ),
    "sparse solve by columns": (
        STATE,
        f"{START}  for j in 0:N {{ Y(P(1, e)) += W(j, e) * sin(Y(j)) where e in P(0, j) / 2:P(1, j) + 1 }}",
    ),
    "sparse update of all": (
        STATE,
        f"{START}  for t in 0:T {{ Y(P(1, e)) += W(i, e) * sin(Y(i) * Y(N - 1 - i)) / 4 where e in 0:P(t, 0) }}",
    ),
    "moving stretch": (
        STATE,
        f"""int At  At = 0  {START}
        for t in 0:T {{ Y(At + k) = sin(Y(At + k) * Y(0)) where k in 0:P(t, 0) / 2 + 1  At = P(t, 1) / 2 }}""",
    ),
    "sliding product": (STATE, "for j in 0:N { Y(j) *=! X(0, k) + Y(k) / 4 where k in max(j - 2, 0):j + 1 }"),
    # Locals and nests
    "local that is updated": (
        HISTORY,
        """for t in 0:T {
          S(i) = X(t, i)  S(i) += W(i, k) * (Y(t - 1, k) ?? 0)  S(0) = S(1) * S(0)  Y(t, i) = sin(S(i))
        }""",
    ),
    "local of an outer loop": (
        HISTORY,
        """for t in 0:T {
          num(N) S
          for j in 0:N { S(j) = sin(S(j - 1) ?? 1) * X(t, j) + (Y(t - 1, j) ?? 0) }
          for j in reversed(1:N) { S(j - 1) *= cos(S(j) * S(0) / 8) }
          Y(t, i) = tanh(S(i) * S(0))
        }""",
    ),
    "inner state": (
        HISTORY,
        "for t in 0:T { S(i) = X(t, i)  for r in 0:t { S(i) = sin(S(i)) * W(0, i) }  Y(t, i) = S(i) * S(0) }",
    ),
    "cascade": (
        HISTORY,
        """num(N, N) Z
        for t in 0:T {
          Y(t, i) = X(t, i)
          for s in 1:N { Z(s, i) = (W(s + 1, 0) ?? 1) * Y(t, i) + W(s, 1) * Z(s, i) / 2  Y(t, i) = sin(Z(s, i)) }
        }""",
    ),
    "two weights": (
        HISTORY,
        """for t in 0:T {
          G(i) +=! W(k, i) * X(t, k)  G(i) += W(i, k) * (Y(t - 1, k) ?? 0)  G(i) *= X(t, i)  G(i) += W(i, k) * X(0, k)
          Y(t, i) = tanh(G(i))
        }""",
    ),
    "stages": (
        STATE,
        f"""{START}  for t in 0:T {{
          K1(i) = sin(Y(i)) * (Y(i - 1) ?? 1)  Half(i) = Y(i) + K1(i) / 4
          K2(i) = sin(Half(i)) * (Half(i - 1) ?? 1)  Y(i) += K2(i) * W(0, i) / 2
        }}""",
    ),
    "window of turns": (
        STATE,
        f"{START}  for t in 0:T {{ for s in t:t + 2 {{ Y(s % N) = sin(Y(t % N)) * X(t, 0) }} }}",
    ),
    # Algorithms that work in place
    "lu": (
        SQUARE,
        f"""{DOMINANT}  for k in 0:N {{
          Y(i, k) = Y(i, k) / Y(k, k) where i in k + 1:N
          Y(i, j) += -Y(i, k) * Y(k, j) where i in k + 1:N, j in k + 1:N
        }}""",
    ),
    "cholesky": (
        SQUARE,
        f"""{DOMINANT}  for i in 0:N {{
          for j in 0:i {{ Y(i, j) += -Y(i, k) * Y(j, k) where k in 0:j  Y(i, j) = Y(i, j) / Y(j, j) }}
          Y(i, i) += -Y(i, k) * Y(i, k) where k in 0:i
          Y(i, i) = sqrt(Y(i, i))
        }}""",
    ),
    "triangular solve": (STATE, "for i in 0:N { S +=! W(i, j) * Y(j) where j in 0:i  Y(i) = (X(0, i) - S) / W(i, i) }"),
    "gauss-seidel": (
        SQUARE,
        """Y(i, j) = W(i, j)  for t in 0:2 { for i in 1:N - 1 { for j in 1:N - 1 {
          Y(i, j) = sin(Y(i - 1, j) * Y(i, j + 1)) + Y(i, j) * Y(i + 1, j - 1) * X(t, j)
        } } }""",
    ),
    "floyd-warshall": (SQUARE, "Y(i, j) = abs(W(i, j))  for k in 0:N { Y(i, j) min= Y(i, k) * Y(k, j) + 0.1 }"),
    "gram-schmidt": (
        SQUARE,
        f"""{DOMINANT}  for k in 0:N {{
          Norm +=! Y(i, k) * Y(i, k)
          Y(i, k) = Y(i, k) * rsqrt(Norm)
          Dot(j) +=! Y(i, k) * Y(i, j) where j in 0:N, if j > k
          Y(i, j) += -Y(i, k) * Dot(j) where j in k + 1:N
        }}""",
    ),
}


def loop_def(name):
    outputs, body = LOOPS[name]
    return define(f"def f(num(T, N) X, num(N, N) W, int(T, N) P) -> ({outputs}) {{ {body} }}")


def loop_arguments(rng, turns=5, width=4):
    return arguments([(turns, width), (width, width), rng.integers(0, width, (turns, width), "int32")], rng)
