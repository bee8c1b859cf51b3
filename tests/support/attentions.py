"""Random variants of attention, written in the many ways that users write them, and arguments for them.

source = variant(random.Random(3))      "def f(float(B, H, L, E) Q, ...) -> (O) { D(b, h, i, j) +=! ..."
"""

import numpy as np

import tcdsl
from tcdsl.support.thresholds import Thresholds

_MASKS = [
    "j <= i",
    "j <= i",
    "j < i",
    "j >= i",
    "j <= i + S - L",
    "0 <= i - j < 5",
    "abs(i - j) <= 3",
    "i - 4 < j && j < i + 2",
    "2*j <= i + 1",
    "j <= 2*i",
    "i + j < S",
    "j <= i && Keep(b, j)",
    "Keep(b, j)",
    "j <= i || j >= S - 2",
    "j / 4 <= i / 4",
]
_SCORES = [
    "D(b, h, i, j)",
    "D(b, h, i, j) * Scale(h)",
    "3 * tanh(D(b, h, i, j) / 3)",
    "D(b, h, i, j) + Bias(h, i, j)",
    "D(b, h, i, j) - Scale(h) * abs(i - j)",
    "D(b, h, i, j) + Relative(i - j + S - 1)",
]
_TERMS = [
    "Q(b, h, i, e) * K(b, {g}, j, e)",
    "Q(b, h, i, e) * K(b, {g}, j, e)",
    "Q(b, h, i, e) * K(b, {g}, j, e) / sqrt(float(E))",
    "-(Q(b, h, i, e) - K(b, {g}, j, e)) * (Q(b, h, i, e) - K(b, {g}, j, e)) / 4",
]
# In these, @ stands for the guard that each reduction over j may have.
_SOFTMAXES = [
    """M(b, h, i) max=! {top} @
  P(b, h, i, j) = exp(Sc(b, h, i, j) - M(b, h, i))
  Z(b, h, i) +=! P(b, h, i, j) @
  O(b, h, i, f) +=! P(b, h, i, j) / Z(b, h, i) * {value} @""",
    """M(b, h, i) max=! {top} @
  Z(b, h, i) +=! exp(Sc(b, h, i, j) - M(b, h, i)) @
  O(b, h, i, f) +=! exp(Sc(b, h, i, j) - M(b, h, i)) * {value} / Z(b, h, i) @""",
    """M(b, h, i) max=! {top} @
  P(b, h, i, j) = exp(0.5 * (Sc(b, h, i, j) - (M(b, h, i) == -inf ? 0 : M(b, h, i))))
  Z(b, h, i) +=! P(b, h, i, j) @
  T(b, h, i, f) +=! P(b, h, i, j) * {value} @
  O(b, h, i, f) = T(b, h, i, f) / (Z(b, h, i) == 0 ? 1 : Z(b, h, i))""",
    """M(b, h, i) max=! {top} @
  Z(b, h, i) +=! exp(Sc(b, h, i, j) - M(b, h, i)) @
  R(b, h, i) = 1 / Z(b, h, i)
  O(b, h, i, f) +=! exp(Sc(b, h, i, j) - M(b, h, i)) * R(b, h, i) * {value} @""",
    """Z(b, h, i) logsumexp=! Sc(b, h, i, j) @
  O(b, h, i, f) +=! exp(Sc(b, h, i, j) - Z(b, h, i)) * {value} @""",
    """Z(b, h, i) +=! exp(Sc(b, h, i, j)) @
  O(b, h, i, f) +=! exp(Sc(b, h, i, j)) / Z(b, h, i) * {value} @""",
    """O(b, h, i, f) +=! sigmoid(Sc(b, h, i, j)) * {value} @""",
    """Z(b, h, i) logsumexp=! Sc(b, h, i, j) @
  O(b, h, j, f) +=! exp(Sc(b, h, i, j) - Z(b, h, i)) * Q(b, h, i, f) @""",
]


def variant(rng):
    mask = rng.choice(_MASKS) if rng.random() < 0.85 else None
    style = rng.choice(["guard", "guard", "select", "select", "added", "finite"]) if mask else None
    head = rng.choice(["h", "h", "h / 2", "0"])
    score = rng.choice(_SCORES)
    score = {
        "select": f"{mask} ? {score} : -inf",
        "added": f"{score} + ({mask} ? 0 : -inf)",
        "finite": f"{mask} ? {score} : -1e30",
    }.get(style, score)
    softmax = rng.choice(_SOFTMAXES).format(
        top=rng.choice(["Sc(b, h, i, j)", "detach(Sc(b, h, i, j))"]), value=f"V(b, {head}, j, f)"
    )
    guard = f"where if {mask}" if style == "guard" else ""
    first = f", if {mask}" if guard and rng.random() < 0.4 else ""
    type, heads = rng.choice(["float", "float", "double"]), "H" if head == "h" else "G"
    return f"""def f({type}(B, H, L, E) Q, {type}(B, {heads}, S, E) K, {type}(B, {heads}, S, F) V, {type}(H) Scale,
      {type}(H, L, S) Bias, {type}(L + S - 1) Relative, bool(B, S) Keep) -> (O{rng.choice(["", "", "", ", Sc"])}) {{
  D(b, h, i, j) +=! {rng.choice(_TERMS).format(g=head)} where h in 0:H{first}
  Sc(b, h, i, j) = {score}
  {softmax.replace("@", guard)}
}}
"""


def arguments(source, rng, rows=None, columns=None, depths=(3, 4)):
    values = np.random.default_rng(rng.randrange(1 << 32))
    b, h, e, f = rng.choice([1, 2]), rng.choice([2, 4]), rng.choice(depths), rng.choice([2, 5])
    rows = rng.randint(5, 24) if rows is None else rows
    columns = rng.choice([rows, rng.randint(5, 24)]) if columns is None else columns
    g = h // 2 if "h / 2" in source else 1 if "K(b, 0" in source else h
    shapes = [(b, h, rows, e), (b, g, columns, e), (b, g, columns, f), (h,), (h, rows, columns), (rows + columns - 1,)]
    dtype = np.float64 if "double" in source else np.float32
    return [*(values.standard_normal(shape).astype(dtype) for shape in shapes), values.random((b, columns)) < 0.7]


def gradient_of(function, source, rng):
    further = [name for name in ("Scale", "Bias", "Relative") if f"{name}(" in source.partition("{")[2]]
    return tcdsl.grad(function, wrt=["Q", "K", "V", *further[: rng.randint(0, 1)]], of=["O"])


def with_seed(function, args, rng):
    outputs = tcdsl.compile(function, *args, target="reference")(*args)
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    return [*args, np.random.default_rng(rng.randrange(1 << 32)).standard_normal(first.shape).astype(first.dtype)]


def spoiled(args, rng):
    args = [x.copy() for x in args]
    for array in rng.choices([args[0], args[1], args[2], args[2], args[4], args[-1]], k=2):
        if array.dtype != bool:
            array.flat[rng.randrange(array.size)] = rng.choice([np.inf, -np.inf, np.nan])
    return args


def assert_like_reference(run, function, args):
    """Infinities and NaNs must be in the same places."""
    results = run(*args), tcdsl.compile(function, *args, target="reference")(*args)
    for got, wanted in zip(*(result if isinstance(result, tuple) else (result,) for result in results), strict=True):
        largest = np.abs(wanted[np.abs(wanted) < 1e8]).max(initial=1)  # not a mask's -1e30
        tolerance = 1e-4 if wanted.dtype == np.float32 else 1e-11
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * largest)


def small_blocks(rng):
    return Thresholds(
        pairs_min_depth=1,
        pairs_min_side=4,
        pairs_min_points=1,
        pairs_block_rows=rng.choice([2, 3, 8]),
        pairs_block_columns=rng.choice([2, 5, 8]),
        pairs_min_chunks=rng.choice([1, 16, 64]),
        pairs_kept_bytes=rng.choice([1 << 20, 1 << 20, -(1 << 20)]),
        pairs_share_bytes=rng.choice([1 << 20, 1 << 20, -(1 << 20)]),
        pairs_always=True,
        hoist_min_sharing=2,
        precompute_min_points=rng.choice([8, 1024]),
    )
