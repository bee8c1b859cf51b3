"""An operator's later calls skip its checks and views. They must give what the first call of their kind would."""

import gc
import weakref

import pytest

import tcdsl
from tcdsl import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional
randn = torch.randn


def attention(n, mask=None):
    return [randn(2, 2, 3, 4), randn(2, 2, 16, 4)[:, :, :n], randn(2, 2, 16, 5)[:, :, :n], mask]


# The operator, its arguments at a size, and whether later calls have a shortcut.
CASES = {
    "key cache": ("scaled_dot_product_attention", attention, True),
    "growing mask": ("scaled_dot_product_attention", lambda n: attention(n, randn(3, n)), True),
    "no batch": ("scaled_dot_product_attention", lambda n: [x[0] for x in attention(n)[:3]], False),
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
    monkeypatch.setattr(tcdsl.Function, "__call__", lambda f, *args: calls.append(f.name) or call(f, *args))
    return calls


@pytest.mark.parametrize("case", CASES)
def test_later_sizes_give_pytorchs_results(case, formula_calls):
    name, arguments, has_shortcut = CASES[case]
    for n in (5, 9, 7, 9):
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
