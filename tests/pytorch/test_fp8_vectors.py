"""The FP8 quantizers and the delayed update against the golden vectors."""

import re

import pytest
import torch
from golden import FP8_VARIANTS
from helpers import assert_same

import transformer_engine.pytorch as te
from transformer_engine.common.spec import FP8
from transformer_engine.pytorch.quant import native, reference
from transformer_engine.pytorch.quant.delayed.amax_history import fresh

E4M3 = te.DType.kFloat8E4M3
QUANTIZERS = {
    "current_e4m3": lambda: te.Float8CurrentScalingQuantizer(E4M3, "cpu"),
    "current_e5m2": lambda: te.Float8CurrentScalingQuantizer(te.DType.kFloat8E5M2, "cpu"),
    "current_e4m3_pow2": lambda: te.Float8CurrentScalingQuantizer(
        E4M3, "cpu", force_pow_2_scales=True
    ),
    "block1d": lambda: te.Float8BlockQuantizer(E4M3, block_scaling_dim=1),
    "block2d": lambda: te.Float8BlockQuantizer(E4M3),
    "block1d_f32": lambda: te.Float8BlockQuantizer(
        E4M3, block_scaling_dim=1, force_pow_2_scales=False
    ),
}


def cases(vectors, variant):
    """(input, whether it is the column copy, data, scale_inv)"""
    found = []
    for key, data in vectors["fp8"].items():
        if match := re.fullmatch(rf"(\w+)\.{variant}(\.row|\.col)?\.data", key):
            scale = vectors["fp8"][key.replace(".data", ".scale_inv")]
            found.append((vectors["inputs"][match[1]], match[2] == ".col", data, scale))
    assert found
    return found


@pytest.mark.parametrize("variant", FP8_VARIANTS)
def test_casts(vectors, implementation, variant):
    backend, device = implementation
    for x, columnwise, data, scale in cases(vectors, variant):
        copies = backend.quantize(x.to(device), FP8_VARIANTS[variant], True, True, None)
        assert_same(copies[columnwise].data.cpu(), data)
        assert_same(copies[columnwise].scale.cpu(), scale)
        if variant.startswith("current"):
            assert_same(copies.col.data.cpu(), data.T)


@pytest.mark.parametrize("variant", QUANTIZERS)
def test_quantizers(vectors, device, variant):
    for x, columnwise, data, scale in cases(vectors, variant):
        metadata = QUANTIZERS[variant]()(x.to(device)).get_metadata()
        side = "columnwise" if columnwise else "rowwise"
        assert_same(metadata[f"{side}_data"].cpu(), data)
        assert_same(metadata[f"{side}_scale_inv"].cpu(), scale)


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("e4m3", FP8),
        ("e5m2", FP8_VARIANTS["current_e5m2"]),
        ("e4m3_pow2", FP8_VARIANTS["current_e4m3_pow2"]),
        ("e4m3_eps", FP8._replace(epsilon=2.0**-10)),
    ],
)
def test_the_scale_rule(vectors, implementation, name, spec):
    backend, device = implementation
    table = vectors["fp8"]
    for amax, scale in zip(table["scale_rule.amax"], table[f"scale_rule.{name}"], strict=True):
        if not amax.isnan():  # a cast skips NaNs, so it never meets such an amax
            copy = backend.quantize(amax.view(1, 1).to(device), spec, True, False, None).row
            assert_same(copy.scale.cpu()[0], torch.ones(()) / scale)


def test_delayed_updates(vectors, implementation):
    (backend, device), table, seen = implementation, vectors["fp8"], 0
    for key in table:
        if not (match := re.fullmatch(r"delayed\.(\w+)_(e.m.)_margin(\d)_len(\d)\.scale", key)):
            continue
        algorithm, element, margin, steps = match.groups()
        target = (448 if element == "e4m3" else 57344) / 2 ** int(margin)
        halves = [fresh(2, int(steps), device) for _ in range(2)]
        expected = zip(table[key], table[key.replace(".scale", ".history")], strict=True)
        earlier = torch.zeros(int(steps), 4)
        for amax, (scale, history) in zip(table["delayed.amax"], expected, strict=True):
            # The vectors freeze a scale while its history holds an infinity. We skip the infinity.
            if algorithm == "max" and earlier.isinf().any():
                finite = earlier.nan_to_num(posinf=0).amax(0).maximum(amax)
                unfrozen = torch.full_like(finite, target) / finite
                scale = unfrozen.where(earlier.isinf().any(0), scale)
            earlier = history
            for half, part in zip(halves, amax.split(2), strict=True):
                half.amax.copy_(part)
            backend.update_scales(halves, algorithm == "most_recent", target)
            assert_same(torch.cat([half.scale for half in halves]).cpu(), scale)
            assert_same(torch.cat([half.amax_history for half in halves], 1).cpu(), history)
        seen += 1
    assert seen == 4


@pytest.mark.parametrize("steps", [1, 2, 9, 257, 1024])
def test_long_histories_match_the_reference(device, steps):
    history = fresh(7, steps, device)
    history.past[:, 1:].uniform_()
    known = type(history)(*(tensor.clone() for tensor in history))
    for _ in range(3):
        known.amax.copy_(history.amax.normal_().relu_())
        native.update_scales([history], False, 448)
        reference.update_scales([known], False, 448)
        assert_same(history, known)


def test_a_given_scale(device):
    scale, amax = torch.tensor([3.0], device=device), torch.tensor([1.0], device=device)
    quantizer = te.Float8Quantizer(scale, amax, E4M3)
    x = torch.randn(3, 50, 70, device=device) * 100
    x[0, 0, 0] = torch.nan
    q = quantizer(x)
    expected = (x * 3).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert_same(q._data.view(torch.float8_e4m3fn).float(), expected.float())
    assert_same(q.dequantize(), expected.float() * (torch.ones_like(scale) / scale))
    assert amax == x.nan_to_num().abs().max()
    scale.fill_(0.5)
    quantizer.update_quantized(torch.ones_like(x), q)
    assert q._scale_inv == 2 and (q.dequantize() == 1).all() and amax > 1
    with pytest.raises(TypeError, match="amax must be"):
        te.Float8Quantizer(scale, 0.0, E4M3)
