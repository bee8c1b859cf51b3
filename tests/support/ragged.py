"""Defs with ranges from data, and arguments for them whose rows differ widely in length."""

import numpy as np

import tcdsl
from tcdsl.api.function import routine_of

_SPARSE = "int(N + 1) Start, int(E) Column, num(E) Value"
_ROW = "e in Start(i):Start(i + 1)"

FORMULAS = {
    "matvec": f"({_SPARSE}, num(N) X) -> (num(N) Y) {{ Y(i) +=! Value(e) * X(Column(e)) where {_ROW} }}",
    "matmul": f"({_SPARSE}, num(N, D) X) -> (num(N, D) Y) {{ Y(i, d) +=! Value(e) * X(Column(e), d) where {_ROW} }}",
    "guarded_matmul": f"""({_SPARSE}, num(N, D) X) -> (num(N, D) Y) {{
      Y(i, d) +=! Value(e) * X(Column(e), d) where if Start(i) <= e < Start(i + 1)
    }}""",
    "counted_matmul": f"""({_SPARSE}, num(N, D) X) -> (num(N, D) Y) {{
      Y(i, d) +=! Value(e) * X(Column(e), d) where k in 0:Start(i + 1) - Start(i), e = Start(i) + k
    }}""",
    "transposed_matmul": f"""({_SPARSE}, num(N, D) X) -> (num(N, D) Y) {{
      Y(Column(e), d) +=! Value(e) * X(i, d) where i in 0:N, {_ROW}
    }}""",
    "attention": f"""({_SPARSE}, num(N, D) X) -> (num(N, D) Y) {{
      Norm(i) logsumexp=! Value(e) where i in 0:N, {_ROW}
      Y(i, d) +=! exp(Value(e) - Norm(i)) * X(Column(e), d) where {_ROW}
    }}""",
    "segment_max": f"(int(N + 1) Start, num(E, D) V) -> (num(N, D) Y) {{ Y(i, d) max=! V(e, d) where {_ROW} }}",
    "segment_mean": f"""(int(N + 1) Start, num(E, D) V) -> (num(N, D) Y) {{
      Y(i, d) +=! V(e, d) / (Start(i + 1) - Start(i)) where {_ROW}
    }}""",
    "segment_product": f"(int(N + 1) Start, num(E) V) -> (num(N) Y) {{ Y(i) *=! 1 + V(e) / 8 where {_ROW} }}",
    "segment_argmax": f"(int(N + 1) Start, num(E) V) -> (int64(N) Y) {{ Y(i) argmax=! V(e) where {_ROW} }}",
    "segment_softmax": f"""(int(N + 1) Start, num(E) V) -> (num(E) Y) {{
      Norm(i) logsumexp=! V(e) where i in 0:N, {_ROW}
      Y(e) +=! exp(V(e) - Norm(i)) where i in 0:N, {_ROW}
    }}""",
    "padded_guard": "(int(N) Length, num(N, T, D) X) -> (Y) { Y(i, d) +=! X(i, t, d) where if t < Length(i) }",
    "padded_range": "(int(N) Length, num(N, T, D) X) -> (Y) { Y(i, d) +=! X(i, t, d) where t in 0:Length(i) }",
}
LOOPS = {
    "solve": f"""({_SPARSE}, num(N) B) -> (num(N) X) {{
      for i in 0:N {{
        Known +=! Value(e) * X(Column(e)) where {_ROW}
        X(i) = B(i) - Known
      }}
    }}""",
    "page_rank": f"""({_SPARSE}, int steps) -> (num(N) Rank) {{
      Rank(i) = 1.0 / N
      for t in 0:steps {{
        Passed(i) +=! Value(e) * Rank(Column(e)) where i in 0:N, {_ROW}
        Rank(i) = 0.85 * Passed(i) + 0.15 / N
      }}
    }}""",
    "masked_rnn": """(int(B) Length, num(B, T, D) X, num(D, D) W) -> (num(B, D) H) {
      for t in 0:T {
        G(b, d) +=! W(d, k) * H(b, k) where if t < Length(b)
        H(b, d) = tanh(G(b, d) + X(b, t, d)) where if t < Length(b)
      }
    }""",
}
PROGRAM = tcdsl.define("\n".join(f"def {name}{text}" for name, text in (FORMULAS | LOOPS).items()))


def arguments(name, rows, entries, width, rng, dtype=np.float32):
    """For a def of FORMULAS. The offsets rise from 0 to `entries`."""
    weights, longest = rng.lognormal(sigma=1.5, size=rows), 2 * entries // rows
    made = {
        "Start": np.insert(rng.multinomial(entries, weights / weights.sum()).cumsum(), 0, 0).astype(np.int32),
        "Column": rng.integers(0, rows, entries, np.int32),
        "Length": rng.integers(-1, longest + 1, rows, np.int32),
    }
    sizes = {"N": rows, "E": entries, "D": width, "T": longest}
    return [
        made[p.name] if p.name in made else rng.standard_normal([sizes[d.name] for d in p.shape], dtype)
        for p in routine_of(PROGRAM[name]).definition.parameters
    ]
