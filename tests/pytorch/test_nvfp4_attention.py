"""The public steps of NVFP4 attention, on any device."""

import pytest
import torch
from attention_helpers import lopsided

from transformer_engine.pytorch.attention import (
    nvfp4,
)
from transformer_engine.pytorch.quant.comparison import relative_error


@pytest.mark.parametrize(("width", "width_v"), [(64, 64), (40, 128), (130, 7)])
def test_dequantizing_gives_the_inputs_to_within_the_format(device, width, width_v):
    inputs = lopsided(device, torch.bfloat16, 70, 300, width, width_v)
    for got, given in zip(nvfp4.dequantize(nvfp4.quantize(*inputs)), inputs, strict=True):
        assert got.shape == given.shape
        assert 0.04 < relative_error(got, given.float()) < 0.11


def test_smoothing_centres_and_balances_and_keeps_the_scores():
    q, k, v = lopsided("cpu", torch.float32, 200, 200, heads=(2, 2))
    smooth_q, smooth_k, _ = nvfp4.smooth(q, k)
    assert max(smooth_q.mean(1).abs().max(), smooth_k.mean(1).abs().max()) < 1e-5
    assert (smooth_q.std(1) / smooth_k.std(1)).log().abs().max() < 0.15
    operands = nvfp4.quantize(q, k, v)
    scores = torch.einsum("bihd,bjhd->bhij", smooth_q, smooth_k)
    scores += operands.query_terms[..., None] + operands.key_terms[:, :, None]
    assert relative_error(scores, torch.einsum("bihd,bjhd->bhij", q, k)) < 1e-6


def test_the_values_are_stored_transposed_and_interleaved():
    q, k, v = (torch.zeros(1, 64, 1, 64) for _ in "qkv")
    v[0, 32 + 8 * 1 + 2 * 2 + 1, 0, 5] = -3
    codes, scales, factors = nvfp4.quantize(q, k, v).v
    depth = 32 + 8 * 2 + 2 * 1 + 1
    assert codes.nonzero().tolist() == [[0, 0, 0, 5, depth // 2]] and codes.max() == 0xF0
    assert scales.nonzero().tolist() == [[0, 0, 0, 5, depth // 16]] and scales.max() == 0x7E
    assert factors.item() == pytest.approx(3 / 6 / 448)


def test_bad_arguments_are_named():
    x = torch.ones(1, 4, 2, 64)
    with pytest.raises(ValueError, match="empty"):
        nvfp4.quantize(x, x[:, :0], x[:, :0])
    with pytest.raises(ValueError, match="head size"):
        nvfp4.smooth(x, x[..., :8])
    with pytest.raises(TypeError, match="operands"):
        nvfp4.dequantize((x, x, x))
