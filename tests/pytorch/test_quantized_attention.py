"""Quantized attention on any device: its reference, its recipes, and its backward pass."""

import contextlib
import math

import pytest
import torch
from attention_helpers import by_formula, random_call
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.common.library import NotSupportedError
from transformer_engine.pytorch.attention import attention, attention_backend
from transformer_engine.pytorch.attention.backends.routes import forget_attention_routes
from transformer_engine.pytorch.quant.comparison import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*slow reference back end")

# The relative error of the output for Gaussian inputs. E4M3 rounds a value by 2.6% and NVFP4 by
# 9.5%, and the errors of two or four operands add up in squares. So does the 1.8% by which FP8's
# weights differ from exponentials.
ERRORS = {"fp8": math.hypot(0.053, 0.018), "nvfp4_qk": 0.134, "nvfp4_qk_pv": 0.19}
modes = pytest.mark.parametrize("mode", ERRORS)


def gaussians(length=150, width=64, batch=1):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(batch, length, heads, width, generator=generator) for heads in (4, 2, 2)]


def output(q, k, v, mode, **options):
    return attention(q, k, v, quantization=mode, **options)[0]


@modes
@pytest.mark.parametrize("width", [40, 128, 160])
def test_the_error_is_that_of_the_format(mode, width):
    inputs = gaussians(400, width)
    error = relative_error(output(*inputs, mode), output(*inputs, "none"))
    assert 0.7 * ERRORS[mode] < error < 1.1 * ERRORS[mode]


@modes
def test_any_layout_mask_and_extra_stays_near_the_formula(mode):
    for seed, extra in enumerate(["", "", "bias", "mask", "alibi", "sinks", "softcap"] * 4):
        call = random_call(seed, "cpu", torch.float32, (24, 64), (1, 70, 140), (extra,))
        got = attention(**call.tensors, **call.options, quantization=mode)
        for ours, exact in zip(got, by_formula(**call.tensors, **call.options), strict=True):
            finite = exact.isfinite()
            assert torch.equal(ours.isfinite(), finite), seed
            assert (ours - exact)[finite].norm() <= 1.2 * ERRORS[mode] * exact[finite].norm(), seed


@modes
def test_a_sequence_rounds_alike_whatever_lies_beside_it(mode):
    inputs = gaussians(230)
    edges = torch.tensor([0, 37, 230], dtype=torch.int32)
    packed = output(*(x[0] for x in inputs), mode, cu_seqlens_q=edges, cu_seqlens_kv=edges)
    assert relative_error(packed[37:], output(*(x[:, 37:] for x in inputs), mode)[0]) < 2e-3


@modes
@pytest.mark.parametrize("gain", [1, 10, 1000])
def test_later_tokens_change_only_the_rounding_of_earlier_ones(mode, gain):
    """They share means and scales, which choose how the earlier ones round."""
    inputs, cut = gaussians(300), 170
    exact = output(*inputs, "none", causal=True)[:, :cut]
    before = relative_error(output(*inputs, mode, causal=True)[:, :cut], exact)
    for x in inputs:
        x[:, cut:] = torch.randn_like(x[:, cut:])
        x[:, cut + 2] *= gain
    assert relative_error(output(*inputs, mode, causal=True)[:, :cut], exact) < 1.1 * before


@modes
def test_an_offset_of_the_keys_moves_only_the_log_sum_exp(mode):
    q, k, v = gaussians()
    out, lse = attention(q, k + 20, v, quantization=mode)
    exact, exact_lse = attention(q, k + 20, v)
    assert relative_error(out, exact) < ERRORS[mode]
    assert (lse - exact_lse).abs().max() < 0.2


def test_nvfp4_is_not_hurt_by_an_offset_of_the_queries_or_by_uneven_channels():
    q, k, v = gaussians()
    sizes = torch.logspace(-1, 1, 64)
    q, k = (q + 3) * sizes, k / sizes
    assert relative_error(output(q, k, v, "nvfp4_qk"), output(q, k, v, "none")) < ERRORS["nvfp4_qk"]


def test_nvfp4_leaves_the_first_and_the_nearest_keys_unrounded():
    inputs = gaussians()
    ahead = torch.arange(150) - torch.arange(150)[:, None]
    hidden = (ahead > 0) | ((ahead < -8) & (torch.arange(150) >= 8))
    got, exact = (output(*inputs, mode, mask=hidden) for mode in ("nvfp4_qk_pv", "none"))
    assert relative_error(got, exact) < 1e-5


@modes
@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30])
def test_values_of_any_size_keep_their_precision(mode, size):
    q, k, v = gaussians()
    got, exact = (output(q, k, v * size, each).double() for each in (mode, "none"))
    assert (got - exact).norm() <= ERRORS[mode] * exact.norm()


@modes
@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_shows_in_the_output(mode, which, value):
    inputs = gaussians(300)
    inputs[which][0, 101, 0, 3] = value
    assert not output(*inputs, mode)[0, 101, 0].isfinite().all()


@modes
def test_the_gradients_are_those_of_the_unrounded_function(mode):
    call = random_call(3, "cpu", torch.float32, (64,), (140,), ("sinks", "bias"))
    plain = call.results()
    quantized = call._replace(options=call.options | {"quantization": mode}).results()
    assert not torch.equal(quantized["out"], plain["out"])
    for name in call.tensors:
        assert torch.equal(quantized[name], plain[name]), name


def test_backward_drops_the_weights_that_forward_dropped():
    q, k, _ = gaussians(64)
    v = torch.eye(64)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()
    weights = output(q, k, v, "nvfp4_qk", dropout=0.5)[0, 40, 0]
    (dv,) = torch.autograd.grad(weights[0], v)
    assert 10 < (weights == 0).sum() < 54
    assert torch.equal(dv[0, :, 0, 0] == 0, weights == 0)


@pytest.mark.parametrize(
    ("chosen", "mode"),
    [
        (recipe.MXFP8BlockScaling(), "none"),
        (recipe.MXFP8BlockScaling(fp8_dpa=True), "fp8"),
        (recipe.DelayedScaling(fp8_dpa=True, fp8_mha=True), "fp8"),
        (recipe.Float8CurrentScaling(fp8_mha=True), "fp8"),
        (recipe.NVFP4BlockScaling(fp8_dpa=True), "nvfp4_qk_pv"),
        (recipe.NVFP4BlockScaling(fp8_dpa=True, nvfp4_attention="qk"), "nvfp4_qk"),
    ],
)
def test_the_recipe_picks_the_mode(chosen, mode):
    inputs, layer = gaussians(), te.DotProductAttention(4, 64, 2, qkv_format="bshd")
    expected, plain = (output(*inputs, each, causal=True) for each in (mode, "none"))
    with te.autocast(recipe=chosen):
        assert torch.equal(layer(*inputs), expected.flatten(2))
        assert torch.equal(te.attention.flash_attn_func(*inputs, causal=True), expected)
        assert torch.equal(output(*inputs, "none", causal=True), plain)
        with te.autocast(enabled=False, recipe=chosen):
            assert torch.equal(layer(*inputs), plain.flatten(2))


def squared(q, k, v):
    return attention(q, k, v, causal=True)[0].square()


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda *inputs: checkpoint(squared, *inputs, use_reentrant=True),
        lambda *inputs: checkpoint(squared, *inputs, use_reentrant=False),
        torch.compile(squared, fullgraph=True, backend="aot_eager"),
    ],
    ids=["reentrant", "checkpoint", "compiled"],
)
def test_checkpoints_and_the_compiler_follow_the_recipe(wrapped):
    def results(function, scope):
        inputs = [x.requires_grad_() for x in gaussians(100)]
        with scope:
            out = function(*inputs)
        out.sum().backward()
        return [out, *(x.grad for x in inputs)]

    nvfp4 = te.autocast(recipe=recipe.NVFP4BlockScaling(fp8_dpa=True))
    for scope in (nvfp4, contextlib.nullcontext()):
        torch.testing.assert_close(results(wrapped, scope), results(squared, scope))


def test_the_reference_warns_unless_it_was_asked_for(recwarn):
    forget_attention_routes()
    with attention_backend("reference"):
        output(*gaussians(), "fp8")
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="fp8 attention on cpu takes the slow reference"):
        output(*gaussians(), "fp8")


@pytest.mark.parametrize("name", ["sdpa", "sm120"])
def test_a_forced_back_end_without_the_mode_raises(name):
    with attention_backend(name), pytest.raises(NotSupportedError, match="no fp8 attention"):
        output(*gaussians(), "fp8")


def test_an_unknown_mode_is_named():
    with pytest.raises(ValueError, match="quantization is 'fp4'"):
        output(*gaussians(), "fp4")
