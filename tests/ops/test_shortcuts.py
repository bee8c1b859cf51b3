"""An operator's later calls skip its checks and views. They must give what the first call of their kind would."""

import gc
import weakref

import pytest

import tcdsl
from tcdsl import ops

torch = pytest.importorskip("torch")
Replay = pytest.importorskip("tcdsl.interop.pytorch.replays").Replay
F = torch.nn.functional
randn = torch.randn


def attention(n, mask=None):
    return [randn(2, 2, 3, 4), randn(2, 2, 16, 4)[:, :, :n], randn(2, 2, 16, 5)[:, :, :n], mask]


# The operator, its arguments at a size, and whether calls at new sizes have a shortcut.
CASES = {
    "key cache": ("scaled_dot_product_attention", attention, True),
    "growing mask": ("scaled_dot_product_attention", lambda n: attention(n, randn(3, n)), True),
    "no batch": ("scaled_dot_product_attention", lambda n: [x[0] for x in attention(n)[:3]], False),
    "softmax": ("softmax", lambda n: [randn(2, n, 3), 1], False),
    "layer_norm": ("layer_norm", lambda n: [randn(2, n, 3, 4), [3, 4], randn(3, 4), randn(3, 4)], True),
    "no weight": ("layer_norm", lambda n: [randn(n, 4), (4,)], True),
    "linear": ("linear", lambda n: [randn(n, 2, 4), randn(3, 4), randn(3)], True),
    "transposed rows": ("linear", lambda n: [randn(4, n).T, randn(3, 4)], True),
    "vector": ("linear", lambda n: [randn(2, n, 4), randn(4)], True),
    "copied rows": ("linear", lambda n: [randn(n, 2, 4).transpose(0, 1), randn(3, 4)], False),
    "repeated bias": ("linear", lambda n: [randn(n, 4), randn(3, 4), randn(1)], False),
    "bias of rows": ("linear", lambda n: [randn(n, 4), randn(3, 4), randn(n, 3)], False),
    "embedding": ("embedding", lambda n: [torch.randint(7, (2, n)), randn(7, 3)], True),
    "converted ids": ("embedding", lambda n: [torch.randint(7, (2, n)).int(), randn(7, 3)], False),
}


@pytest.fixture
def formula_calls(monkeypatch):
    calls, call = [], tcdsl.Function.__call__
    monkeypatch.setattr(
        tcdsl.Function, "__call__", lambda f, *args, **named: calls.append(f.name) or call(f, *args, **named)
    )
    return calls


@pytest.mark.parametrize("case", CASES)
def test_later_sizes_give_pytorchs_results(case, formula_calls):
    name, arguments, has_shortcut = CASES[case]
    for n in (5, 9, 7):
        formula_calls.clear()
        given = arguments(n)
        result = getattr(ops, name)(*given)
        torch.testing.assert_close(result, getattr(F, name)(*given), atol=1e-5, rtol=1e-4)
        assert result.is_contiguous()
        assert result._base is None
    assert bool(formula_calls) != has_shortcut


def derivatives(operator, given):
    """The result, changed in place as an activation may be, its gradients, and the gradients of their squares."""
    inputs = [x for x in given if getattr(x, "requires_grad", False)]
    result = operator(*given)
    if operator.__name__ != "scaled_dot_product_attention":  # which saves its result
        result.mul_(2)
    first = torch.autograd.grad(result.sin().sum(), inputs, create_graph=True)
    return result, first, torch.autograd.grad(sum(x.square().sum() for x in first), inputs)


@pytest.mark.parametrize("case", ["growing mask", "layer_norm", "no weight", "linear", "vector", "embedding"])
def test_later_sizes_give_pytorchs_derivatives(case):
    name, arguments, _ = CASES[case]
    for n in (5, 9, 9):
        given = [
            x.double().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments(n)
        ]
        ours = derivatives(getattr(ops, name), given)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            torch.testing.assert_close(ours, derivatives(getattr(F, name), given))
    assert "TcdslOperator" in getattr(ops, name)(*given).grad_fn.name()


def channels_last(*shape):
    return randn(shape).contiguous(memory_format=torch.channels_last)


REPEATED = {
    "group_norm": lambda: [channels_last(2, 6, 3, 5), 2, randn(6), randn(6)],
    "layer_norm": lambda: [randn(2, 3, 11), (11,), None, randn(11)],
    "softmax": lambda: [randn(2, 3, 4, 5), 2],
    "conv2d": lambda: [channels_last(2, 4, 5, 6), channels_last(6, 2, 3, 3), randn(6), (1, 2), 1, 1, 2],
    "log_softmax": lambda: [randn(3, 14), -1],
}


@pytest.mark.parametrize("name", REPEATED)
def test_repeated_layouts_are_replayed_in_both_passes(name, formula_calls, monkeypatch):
    replays, run = [], Replay.run
    monkeypatch.setattr(Replay, "run", lambda *args: replays.append(1) or run(*args))
    for turn in range(7):
        formula_calls.clear()
        replays.clear()
        given = [x.double().requires_grad_() if torch.is_tensor(x) else x for x in REPEATED[name]()]
        inputs = [x for x in given if torch.is_tensor(x)]
        results = getattr(ops, name)(*given), getattr(F, name)(*given)
        seed = torch.randn_like(results[1]) if turn != 3 else randn(()).double().expand_as(results[1])
        ours, theirs = (torch.autograd.grad(y, inputs, seed, create_graph=turn == 4) for y in results)
        torch.testing.assert_close((results[0], ours), (results[1], theirs))
        assert results[0].stride() == results[1].stride()
        if turn == 4:
            weights = torch.randn_like(ours[0])
            torch.testing.assert_close(
                *(torch.autograd.grad(d[0], inputs, weights, materialize_grads=True) for d in (ours, theirs))
            )
    assert (formula_calls, len(replays)) == ([], 2)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_convolutions_own_gradients_are_replayed_for_one_size(needs_grad, formula_calls):
    """At a stride of 2, inputs of two sizes have seeds of one."""
    for size in 7, 8, 7, 8, 8:
        formula_calls.clear()
        x, w, seed = (channels_last(*shape).double() for shape in [(2, 4, size, 7), (6, 4, 3, 3), (2, 6, 3, 3)])
        seed.requires_grad_(needs_grad)

        def results(library):
            found = library.conv2d_input(x.shape, w, seed, 2), library.conv2d_weight(x, w.shape, seed, 2)  # noqa: B023
            return found, needs_grad and [torch.autograd.grad(y.sin().sum(), seed) for y in found]  # noqa: B023

        torch.testing.assert_close(results(ops), results(torch.nn.grad))
    assert not formula_calls


def test_a_permuted_view_of_an_expanded_tensor_is_not_taken_for_a_reshaped_one():
    for _ in range(3):
        x, w, seed = randn(2, 1, 1, 1).expand(2, 5, 5, 3).requires_grad_(), randn(1, 1, 3, 1), randn(2, 5, 5, 1)
        (gradient,) = torch.autograd.grad(ops.conv2d(x, w, channels_last=True), x, seed)
        torch.testing.assert_close(gradient, seed * w.view(3))


def test_the_gradient_of_an_argument_that_is_not_saved_has_its_layout():
    for _ in range(5):
        x, w, seed = channels_last(2, 8, 5, 5).requires_grad_(), channels_last(4, 4, 3, 3), randn(2, 4, 3, 3)
        ours, theirs = (torch.autograd.grad(library.conv2d(x, w, groups=2), x, seed)[0] for library in (ops, F))
        torch.testing.assert_close(ours, theirs)
        assert ours.stride() == x.stride()


def test_a_replay_notices_what_happened_to_a_saved_tensor():
    for _ in range(3):
        ops.linear(x := randn(4, 17, requires_grad=True), w := randn(3, 17, requires_grad=True)).backward(randn(4, 3))
    y, seed = ops.linear(x, w), randn(4, 3)
    w.data = randn(17, 3).T
    torch.testing.assert_close(torch.autograd.grad(y, (x, w), seed, retain_graph=True)[0], seed @ w)
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(seed)


def test_a_settled_backward_pass_notices_other_seeds_and_layouts():
    """Its kernel has to be the shapes' own first, which `dynamic=False` makes it at once."""
    with tcdsl.options(dynamic=False):
        for turn in range(12):
            x, w, seed = randn(4, 19, requires_grad=True), randn(3, 19, requires_grad=True), randn(4, 3)
            y = ops.linear(x, w)
            if turn == 8:
                w.data = randn(19, 3).T
            seed = randn(3, 4).T if turn == 9 else seed
            found = torch.autograd.grad(y, (x, w), seed, create_graph=turn == 10)
            torch.testing.assert_close(found, (seed @ w, seed.T @ x))
            assert found[0].requires_grad == (turn == 10)
    assert y.grad_fn.call[0].usual


def test_a_checkpoint_saves_the_same_in_both_runs():
    from torch.utils.checkpoint import checkpoint

    x, w = randn(3, 2, 13, requires_grad=True), randn(3, 13, requires_grad=True)
    ours = torch.autograd.grad(checkpoint(ops.linear, x, w, use_reentrant=False).sum(), (x, w))
    torch.testing.assert_close(ours, torch.autograd.grad(F.linear(x, w).sum(), (x, w)))


def test_bad_calls_of_a_known_kind_get_the_operators_errors():
    q, k, v, mask = attention(5, randn(3, 5))
    ops.scaled_dot_product_attention(q, k, v, mask, is_causal=False)
    with pytest.raises(tcdsl.ShapeError, match="key and value must have the same length"):
        ops.scaled_dot_product_attention(q, k, v[:, :, :4], mask)
    with pytest.raises(tcdsl.ShapeError, match="query and key must have the same last dimension"):
        ops.scaled_dot_product_attention(q, k[..., :3], v, mask)
    with pytest.raises(tcdsl.ShapeError, match="attn_mask must broadcast"):
        ops.scaled_dot_product_attention(q, k, v, randn(3, 4))
    with pytest.raises(tcdsl.ArgumentError, match="is_causal must be True or False"):
        ops.scaled_dot_product_attention(q, k, v, mask, is_causal=0)
    ops.layer_norm(randn(5, 4), (4,))
    with pytest.raises(tcdsl.ShapeError, match="must be made of integers"):
        ops.layer_norm(randn(5, 4), (4.0,))
    ops.embedding(torch.randint(7, (2, 5)), randn(7, 3))
    with pytest.raises(tcdsl.BoundsError):
        ops.embedding(torch.full((2, 5), 7), randn(7, 3))


def test_a_known_kind_still_heeds_pytorchs_modes():
    x, w = randn(5, 2, 4), randn(3, 4)
    ops.linear(x, w)
    assert ops.linear(x, w.clone().requires_grad_()).grad_fn
    assert ops.linear(x[:0], w).shape == (0, 2, 3)
    torch.testing.assert_close(ops.linear(x._neg_view(), w), F.linear(-x, w))
    with torch.autocast("cpu"):
        assert ops.linear(x, w).dtype is torch.bfloat16


@pytest.mark.filterwarnings("ignore:.*(nested|[Ss]parse).*:UserWarning")
def test_tensors_without_strides_are_refused_after_a_replay():
    w = randn(3, 4)
    for _ in range(3):
        ops.linear(randn(6, 4), w)
    for x in (
        torch.nested.nested_tensor([randn(2, 4), randn(4, 4)]),
        randn(6, 4).to_sparse_csr(),
        randn(6, 4).to_sparse(),
    ):
        with pytest.raises(tcdsl.ArgumentError):
            ops.linear(x, w)


def test_one_tensor_given_twice_is_not_taken_for_the_rule():
    x, y = randn(6, 6), randn(6, 6)
    for given in ((x, x), (x, y), (y, x)):
        torch.testing.assert_close(ops.linear(*given), F.linear(*given))


def test_no_argument_is_kept():
    x, w = randn(5, 2, 11), randn(3, 11)
    references = [weakref.ref(tensor) for tensor in (x, w, ops.linear(x, w))]
    del x, w
    gc.collect()
    assert not any(reference() for reference in references)
