"""Packed weights times rows that are not quantized."""

import random

import pytest
import torch
from helpers import assert_same, peak_bytes
from torch.testing import assert_close

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import MXFP8BlockScaling, NVFP4BlockScaling
from transformer_engine.common.spec import MXFP8_E4M3, MXFP8_E5M2, NVFP4
from transformer_engine.pytorch import quant
from transformer_engine.pytorch.quant import first_use
from transformer_engine.pytorch.quant.comparison import relative_error
from transformer_engine.pytorch.quant.native import weight_only

DTYPES = (torch.float16, torch.bfloat16)
RECIPES = {"nvfp4": NVFP4BlockScaling(), "mxfp8": MXFP8BlockScaling()}
SPECS = [spec.with_layout(layout) for spec in (NVFP4, MXFP8_E4M3) for layout in ("plain", "gemm")]
each_spec = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: f"{spec.format}-{spec.layout}")
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def weight(device, spec, rows, cols):
    values = torch.randn(rows, cols, device=device) * torch.randn(rows, cols, device=device).exp()
    return quant.quantize(values / 32, spec, True, False).row


def product(x, w, bias=None):
    """Into the middle of a matrix of NaN, which must stay around it."""
    frame = x.new_full((len(x) + 2, w.rows + 3), torch.nan)
    quant.weight_only_gemm_into(x, w, bias, frame[1:-1, 1:-2])
    out = frame[1:-1, 1:-2].clone()
    frame[1:-1, 1:-2] = torch.nan
    assert frame.isnan().all()
    return out


def assert_right(got, x, values, bias=None):
    """Rounding the output gives a quarter of an epsilon, and rounding the weight as much again."""
    exact = x.double() @ values.double().T + (0 if bias is None else bias)
    assert relative_error(got, exact) <= 0.6 * torch.finfo(got.dtype).eps, (x.shape, values.shape)


def packed_layer(device, recipe, make=te.Linear, *sizes):
    with torch.no_grad(), te.quantized_model_init(recipe=recipe):
        layer = make(*sizes or (1024, 2048), params_dtype=torch.bfloat16, device=device)
        for name, parameter in layer.named_parameters():
            if "bias" in name:
                parameter.normal_()
    return layer.requires_grad_(False)


@each_spec
@each_dtype
def test_any_size_with_the_same_bits_each_time(device, spec, dtype):
    draw = random.Random(0)
    for m in (1, 2, 8, 9, 16, 17, 32, 33, 64, 65):
        n, k = draw.choice([16, 37, 128, 301]), draw.choice([5, 16, 48, 96, 333, 576, 1024, 2080])
        w, bias = weight(device, spec, n, k), torch.randn(n, device=device, dtype=dtype)
        x = torch.randn(m, k + 8, device=device, dtype=dtype)
        x = draw.choice([x[:, :k], x[:, 1 : k + 1], x[:, :k].contiguous(), x[:, :k].T.clone().T])
        bias = draw.choice([bias, None])
        first = product(x, w, bias)
        assert_right(first, x, quant.dequantize(w, torch.float32), bias)
        assert all(torch.equal(product(x, w, bias), first) for _ in range(2))


@each_spec
@pytest.mark.parametrize("shape", [(40000, 1056), (512, 14336)], ids=str)
def test_weights_that_fill_the_card_and_weights_that_are_split(gpu, spec, shape):
    w = weight(gpu, spec, *shape)
    values = quant.dequantize(w, torch.float32)
    for m in (1, 16, 31, 64):
        x = torch.randn(m, shape[1], device=gpu, dtype=torch.bfloat16)
        assert_right(product(x, w), x, values)


@each_dtype
@pytest.mark.parametrize("spec", [NVFP4, MXFP8_E4M3], ids=lambda spec: spec.format)
def test_every_code_under_every_scale_is_decoded_exactly(device, spec, dtype):
    scales = torch.arange(127) if spec == NVFP4 else torch.arange(10, 240)
    if spec != NVFP4 and dtype == torch.float16:
        scales = torch.arange(95, 135)  # the weights that FP16 can hold
    w = weight(device, spec, 8 * len(scales), 64)
    codes = torch.arange(w.data.numel()).view_as(w.data) % 256
    w.data.copy_(codes if spec == NVFP4 else codes.where(codes % 128 != 127, 0))
    w.scale[: w.rows, : 64 // spec.block] = scales.repeat_interleave(8)[:, None]
    if spec == NVFP4:
        w.amax.fill_(448 * 6)
    got = product(torch.eye(64, device=device, dtype=dtype), w)
    assert torch.equal(got, quant.dequantize(w, dtype).T)


@each_dtype
def test_nan_reaches_its_own_results_and_no_others(device, dtype):
    x = torch.ones(3, 256, device=device, dtype=dtype)
    x[1, 200] = torch.nan
    for spec, nan in ((NVFP4, 0x7F), (MXFP8_E4M3, 0xFF)):
        w = weight(device, spec, 20, 256)
        expected = torch.zeros(3, 20, dtype=torch.bool, device=device)
        w.scale[4, 3], expected[1], expected[:, 4] = nan, True, True
        if spec == MXFP8_E4M3:
            w.data[9, 77], w.data[13, 0], expected[:, [9, 13]] = 0x7F, 0xFF, True
        assert torch.equal(product(x, w).isnan(), expected)


def test_what_the_kernel_does_not_take_is_dequantized(device):
    for spec, dtype in ((MXFP8_E5M2, torch.bfloat16), (NVFP4, torch.float32)):
        w, x = weight(device, spec, 40, 64), torch.randn(2, 64, device=device, dtype=dtype)
        assert_close(product(x, w), x @ quant.dequantize(w, dtype).T)


@each_recipe
def test_a_packed_layer_eager_and_compiled(device, recipe):
    layer = packed_layer(device, recipe, te.Linear, 96, 80)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 70):
            x = torch.randn(rows, 96, device=device, dtype=torch.bfloat16)
            assert_right(layer(x), x, layer.weight.dequantize(dtype=torch.float32), layer.bias)
            assert torch.equal(compiled(x), layer(x))


@each_recipe
def test_packed_experts_of_any_size(device, recipe):
    layer, splits = packed_layer(device, recipe, te.GroupedLinear, 3, 96, 75), [5, 0, 70]
    x = torch.randn(75, 96, device=device, dtype=torch.bfloat16)
    y = layer(x, splits)
    for index, rows in ((0, slice(5)), (2, slice(5, 75))):
        w, bias = (getattr(layer, f"{name}{index}") for name in ("weight", "bias"))
        assert_right(y[rows], x[rows], w.dequantize(dtype=torch.float32), bias)


@each_recipe
def test_a_few_rows_make_no_wide_copy_and_can_be_captured(gpu, recipe):
    layer, x = packed_layer(gpu, recipe), torch.randn(4, 1024, device=gpu, dtype=torch.bfloat16)
    layer(x)
    assert peak_bytes(lambda: layer(x)) < layer.weight.numel() / 2
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(x))


@pytest.mark.usefixtures("fresh_choices")
def test_a_card_that_we_have_not_run_is_checked_first(monkeypatch, device):
    def exact(x, w, bias, out):
        out.copy_(x.float() @ quant.dequantize(w, torch.float32).T + bias)

    monkeypatch.setattr(first_use, "RUN_BY_US", ())
    if device.type == "cpu":
        monkeypatch.setattr(weight_only, "multiply", exact)
    first_use.check_weight_only(device, NVFP4, torch.bfloat16)
    monkeypatch.setattr(weight_only, "multiply", lambda x, w, bias, out: exact(x, w, 0, out))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"weight-only mxfp8 .* NVTE_BACKEND=reference"):
            first_use.check_weight_only(device, MXFP8_E4M3, torch.bfloat16)


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("shape", [(1, 64), (2, 3, 64), (64,), (70, 64), (0, 64)])
def test_inference_gives_the_bits_of_a_call_with_autograd(device, recipe, shape):
    """Without autograd, the layer takes a shorter way to its GEMM."""
    with te.quantized_model_init(recipe=RECIPES[recipe]):
        layer = te.Linear(64, 40, params_dtype=torch.bfloat16, device=device)
    layer.bias.data.normal_()
    x = torch.randn(shape, dtype=torch.bfloat16, device=device)
    expected = layer(x)
    assert expected.requires_grad
    with torch.no_grad():
        assert_same(layer(x), expected.detach())
        layer.bias.data = layer.bias.data[:-1]
        with pytest.raises(ValueError, match="bias is"):
            layer(x)
