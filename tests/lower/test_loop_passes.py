"""Each pass on loops acts at the sizes that it is meant for, and keeps the values of a plain NumPy loop."""

import numpy as np
import pytest
from scipy import signal

import tcdsl
from tests.support.defs import define

FILTER = "def f(float(T) X, float a) -> (float(T) Y) { for t in %s { Y(t) = a * (Y(t %s 1) ?? 0) + X(t) } }"
CHANNELS = (
    "def f(float({0}) X, float(C) A) -> (float({0}) Y) {{ for t in 0:T {{ Y({1}) = A(c) * (Y({2}) ?? 0) + X({1}) }} }}"
)
TIME_FIRST, TIME_LAST = CHANNELS.format("T, C", "t, c", "t - 1, c"), CHANNELS.format("C, T", "c, t", "c, t - 1")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def filtered(x, a):
    """Along the first axis."""
    y, state = np.empty_like(x), np.zeros(x.shape[1:], x.dtype)
    for t, row in enumerate(x):
        y[t] = state = a * state + row
    return y


def assert_same_bits(ours, expected):
    np.testing.assert_array_equal(ours.view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize("channels", [3, 83])
def test_blocks_of_channels_are_transposed_in_strips(channels):
    x, a = normal(channels, 2003), normal(channels) / 4
    kernel = tcdsl.compile(define(TIME_LAST), x, a)
    assert_same_bits(kernel(x, a), filtered(x.T, a).T.copy())
    if channels > 3:
        assert "blocks of channels" in (text := kernel.explain())
        assert "strips" in text and "left over" in text and "slow" not in text


def test_a_gradient_keeps_its_history_in_its_output():
    x, a, seed = normal(300, 1203), normal(1203) / 4, normal(300, 1203, seed=1)
    kernel = tcdsl.compile(tcdsl.grad(define(TIME_FIRST)), x, a, seed)
    assert kernel.workspace_bytes < x.nbytes / 10 and "pieces" in kernel.explain()
    d_x, d_a = kernel(x, a, seed)
    assert_same_bits(d_x, filtered(seed[::-1], a)[::-1].copy())
    np.testing.assert_allclose(d_a, (d_x[1:] * filtered(x, a)[:-1].astype(float)).sum(0), rtol=1e-4, atol=1e-3)


def test_a_run_time_number_of_channels_has_whole_blocks_and_a_rest():
    channels = tcdsl.Dynamic(2000)
    kernel = tcdsl.compile(
        define(TIME_FIRST), tcdsl.Spec((100, channels), "float32"), tcdsl.Spec((channels,), "float32")
    )
    for count in 0, 1, 683, 2000, 5001:
        x, a = normal(100, count), normal(count) / 4
        assert_same_bits(kernel(x, a), filtered(x, a))


@pytest.mark.parametrize("order", ["up", "down"])
def test_guessed_states_give_the_bits_of_the_plain_loop(order):
    """A filter that forgets at once, one that is too slow for the guesses, and ones that do so only in places."""
    step = 1 if order == "up" else -1
    f = define(FILTER % (("0:T", "-") if order == "up" else ("reversed(0:T)", "+")))
    noise = normal(20_011)
    kernel = tcdsl.compile(f, noise, 0.5)
    assert "stretch" in kernel.explain()
    spiky, zeros, spoiled = noise.copy(), -np.zeros_like(noise), noise.copy()
    spiky[::3001], spoiled[9000] = 1e35, np.nan
    for x, a in (noise, 0.5), (noise, 0.9999), (noise, -1), (spiky, 0.9), (zeros, -0.5), (spoiled, 0.5):
        expected = filtered(x[::step], np.float32(a))[::step]
        np.testing.assert_array_equal(kernel(x, a), expected)
        np.testing.assert_array_equal(np.signbit(kernel(x, a))[expected == 0], np.signbit(expected)[expected == 0])


def test_guesses_serve_every_number_of_turns():
    kernel = tcdsl.compile(define(FILTER % ("0:T", "-")), tcdsl.Spec((tcdsl.Dynamic(50_000),), "float32"), 0.5)
    assert "stretch" in kernel.explain()
    for turns in 0, 1, 543, 544, 1700, 9001:
        assert_same_bits(kernel(normal(turns), 0.5), filtered(normal(turns), np.float32(0.5)))


def test_a_state_that_never_forgets_is_not_guessed():
    f = define("def f(float(T) X) -> (float(T) Y) { for t in 0:T { Y(t) = (Y(t - 1) ?? 0) + X(t) } }")
    assert "stretch" not in tcdsl.compile(f, tcdsl.Spec((10**6,), "float32")).explain()


def test_a_sum_over_the_last_turns_keeps_its_taps_in_states():
    f = define("""def f(double(C, T) X, double(K) A) -> (double(C, T) Y) {
      for t in 0:T { Back(c) +=! A(k) * Y(c, t - 1 - k) where k in 0:K, if k < t   Y(c, t) = X(c, t) - Back(c) }
    }""")
    x, a = normal(9, 300).astype(float), np.array([0.3, -0.2, 0.1, 0.05, -0.1])
    kernel = tcdsl.compile(f, x, a)
    assert "sum over" not in kernel.explain() and "slow" not in kernel.explain()
    np.testing.assert_allclose(kernel(x, a), signal.lfilter([1], [1, *a], x), atol=1e-12)


def test_a_table_keeps_only_two_rows():
    f = define("""def f(int(N) A, int(M) B) -> (Longest) {
      int(N + 1, M + 1) L
      for i in 1:N + 1 { for j in 1:M + 1 {
        L(i, j) = A(i - 1) == B(j - 1) ? L(i - 1, j - 1) + 1 : max(L(i - 1, j), L(i, j - 1))
      } }
      Longest = L(N, M)
    }""")
    a = np.arange(3000, dtype=np.int32)
    b = np.concatenate([a[::7], -a[1:2000], a[5::7]])  # changing from one rising run to the other gains nothing
    kernel = tcdsl.compile(f, a, b)
    assert kernel(a, b) == len(a[::7])
    assert kernel.workspace_bytes < 64 * b.nbytes


def test_a_history_of_grids_takes_turns_in_a_ring():
    f = define("""def f(float(H, W) U0, int steps) -> (Last) {
      float(steps + 2, H, W) U
      U(0, y, x) = U0(y, x)
      U(1, y, x) = U0(y, x)
      for t in 1:steps + 1 {
        U(t + 1, y, x) = 1.5 * U(t, y, x) - U(t - 1, y, x) + 0.25 * (U(t, y, min(x + 1, W - 1)) + U(t, (y - 1) % H, x))
          where y in 0:H, x in 0:W
      }
      Last(y, x) = U(steps + 1, y, x)
    }""")
    old = new = start = normal(40, 50)
    for _ in range(200):
        around = np.concatenate([new[:, 1:], new[:, -1:]], 1) + np.roll(new, 1, 0)
        old, new = new, np.float32(1.5) * new - old + np.float32(0.25) * around
    kernel = tcdsl.compile(f, start, 200)
    assert_same_bits(kernel(start), new)
    assert kernel.workspace_bytes < 20 * start.nbytes
    assert "% 3" in kernel.emit("nests") and "slow" not in kernel.explain()


def test_wrapped_and_clamped_neighbours_are_right_at_any_width():
    f = define("""def f(float(W) X, int steps) -> (U) {
      U(x) = X(x)
      for t in 0:steps { U(x) = U((x + 3) % W) - 0.5 * U((x - 2) % W) + 0.25 * U(max(x - 1, 0)) where x in 0:W }
    }""")
    for_any = tcdsl.compile(f, tcdsl.Spec((tcdsl.Dynamic(64),), "float32"), 9)
    assert "slow" not in for_any.explain()
    for width in 1, 2, 3, 37:
        u = x = normal(width)
        for _ in range(9):
            u = np.roll(u, -3) - np.float32(0.5) * np.roll(u, 2) + np.float32(0.25) * np.concatenate([u[:1], u[:-1]])
        assert_same_bits(tcdsl.compile(f, x, 9)(x), u)
        assert_same_bits(for_any(x), u)


def test_costly_values_are_computed_once():
    """One that no turn changes, one that two statements hold, and one that the next turn wants again."""
    f = define("""def f(double(T, C) X, double(C) A) -> (double(T, C) Y, double(T, C) Z) {
      for t in 0:T {
        Y(t, c) = tanh(A(c)) * (Y(t - 1, c) ?? 0) + exp(X(t, c) ?? 0)
        Z(t, k) = (Z(t - 1, k) ?? 0) * 0.5 + exp(X(t, k) ?? 0) - exp(X(t - 1, k) ?? 0) where k in 0:C
      }
    }""")
    x, a = normal(30, 32).astype(float), normal(32).astype(float)
    kernel = tcdsl.compile(f, x, a)
    before, loop = kernel.emit("nests").split("for t in")
    assert "tanh" in before and "tanh" not in loop and loop.count("exp(") == 1
    y, z = kernel(x, a)
    np.testing.assert_allclose(y, filtered(np.exp(x), np.tanh(a)))
    np.testing.assert_allclose(z, filtered(np.diff(np.exp(x), axis=0, prepend=1), 0.5))


def test_a_total_over_many_turns_stays_accurate():
    f = define("""def f(float(T, C) X) -> (S) {
      float(T, C) H
      for t in 0:T { H(t, c) = 0.5 * (H(t - 1, c) ?? 0) + X(t, c) }
      S(c) +=! H(t, c)
    }""")
    x = np.broadcast_to(np.float32(0.05), (3_000_000, 8))
    kernel = tcdsl.compile(f, x)
    assert kernel.workspace_bytes < 2**20
    np.testing.assert_allclose(kernel(x), 300_000, rtol=1e-5)


def test_no_address_waits_for_a_total():
    f = define("def f(float(N, K) X, float(K) V) -> (Y) { P(i) argmax=! X(i, k)   Y(i) = 2 * (V(P(i)) ?? 0) }")
    x, v = normal(5, 40), normal(40)
    np.testing.assert_array_equal(f(x, v), 2 * v[x.argmax(1)])


def test_two_kinds_of_reduction_over_channels_keep_the_order_of_turns():
    f = define("""def f(float(C, T) X) -> (float(T) E) {
      float(C) H
      E(t) = 1
      for t in 0:T { H(c) = 0.5 * H(c) + X(c, t)   E(t / 2) max= H(c)   E(t / 2) min= H(c) + 5 }
    }""")
    x, expected = normal(64, 20), np.ones(20, np.float32)
    for t, row in enumerate(filtered(x.T, np.float32(0.5))):
        expected[t // 2] = min(max(expected[t // 2], row.max()), row.min() + 5)
    assert_same_bits(f(x), expected)


def test_padding_starts_at_the_end_of_a_state_that_shrinks():
    f = define("""def f(float(T, C) X) -> (float(T, C) H) {
      H(t, c) = X(t, c)
      for i in 0:C { for t in 0:T { H(t, c) = (H(t - 1, c + 1) ?? 0) + 0.5 * H(t, c) where c in i:C } }
    }""")
    x = normal(6, 9)
    padded = np.pad(x, ((1, 0), (0, 1)))
    for i, t in np.ndindex(9, 6):
        padded[t + 1, i:-1] = padded[t, i + 1 :] + np.float32(0.5) * padded[t + 1, i:-1]
    assert_same_bits(f(x), padded[1:, :-1].copy())


def test_a_flag_that_each_turn_picks_does_not_switch_the_whole_loop():
    f = define("""def f(float(T, K) X, bool(K) Wanted) -> (float(2) Y) {
      Y(i) = 0
      for t in 0:T { Best argmax=! X(t, k)   Y(0) = Y(0) + X(t, 0) where if Wanted(Best) ?? false }
    }""")
    x = normal(30, 8)
    for wanted in np.arange(8) < 4, np.arange(8) >= 4:
        np.testing.assert_allclose(f(x, wanted), [x[wanted[x.argmax(1)], 0].sum(), 0], atol=1e-5)


def test_a_store_stays_if_the_next_one_reads_it_in_a_guard():
    f = define("""def f(int(T, C) L, int(E) X) -> (int(T, C) S) {
      for t in 0:T { S(t, c) = L(t, c)   S(t, c) += X(e) where e in 0:E, if e < S(t, c) }
    }""")
    lengths, x = np.arange(20, dtype=np.int32).reshape(5, 4), np.arange(1, 21, dtype=np.int32)
    np.testing.assert_array_equal(f(lengths, x), lengths + lengths * (lengths + 1) // 2)


def test_a_read_that_is_always_outside_needs_no_state():
    f = define("""def f(float(T, C) X) -> (Y) {
      float(2, T, C) H
      for t in 0:T { H(i, t, c) = (H(-1, t, c) ?? 1) + X(t, c) }
      Y(i, t, c) = H(1 - i, t, c) where i in 0:2
    }""")
    x = normal(19, 5)
    np.testing.assert_array_equal(f(x), [x + 1, x + 1])
