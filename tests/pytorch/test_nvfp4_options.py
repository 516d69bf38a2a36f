"""NVFP4's options, from the casts to the layers. test_vectors.py has the bytes of four-over-six and
row scaling, and test_nvfp4_accurate.py the rest of the search and the rotation."""

import functools
import pickle
import random

import pytest
import torch
from helpers import assert_same, assert_same_copies, train_step

import transformer_engine.pytorch as te
from transformer_engine.common.plan import plan_for
from transformer_engine.common.recipe import NVFP4BlockScaling
from transformer_engine.common.spec import NVFP4, NVFP4_ROTATED, ceil_div
from transformer_engine.pytorch import quant
from transformer_engine.pytorch.parallel import shards
from transformer_engine.pytorch.quant import native, reference
from transformer_engine.pytorch.quant.casts import quantize_part, raise_to
from transformer_engine.pytorch.quant.comparison import relative_error
from transformer_engine.pytorch.quant.grouped import native as grouped_native
from transformer_engine.pytorch.quant.grouped import reference as grouped_reference
from transformer_engine.pytorch.quant.grouped.interface import BAND, Gather

DTYPES = torch.bfloat16, torch.float16, torch.float32
RECIPES = {
    name: NVFP4BlockScaling(disable_stochastic_rounding=True, **options)
    for name, options in {
        "4over6": {"nvfp4_4over6": "all"},
        "rows": {"row_scaled_activation": True, "disable_rht": True},
        "searched": {"nvfp4_scale_search": "weights", "nvfp4_4over6": "activations"},
        "both": {
            "nvfp4_4over6": "all",
            "nvfp4_4over6_e4m3_use_256": "activations",
            "nvfp4_4over6_err_mode": "MSE",
            "row_scaled_activation": True,
        },
    }.items()
}
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
each_kind = pytest.mark.parametrize("kind", ["4over6", "searched", "rotated"])


def draw_spec(rng, kind, may_scale_rows=True):
    layout, keep_nonfinite = rng.choice(("plain", "gemm")), rng.random() < 0.5
    if kind == "rotated":
        return NVFP4_ROTATED._replace(layout=layout, keep_nonfinite=keep_nonfinite)
    row_scaled, hadamard = (may_scale_rows and rng.random() < 0.5 for _ in range(2))
    spec = NVFP4._replace(layout=layout, hadamard=hadamard, keep_nonfinite=keep_nonfinite)
    if kind == "searched":
        return spec.with_options("", rng.random() < 0.5, row_scaled, searched=True)
    error = rng.choice(("MAE", "MSE", "") if row_scaled else ("MAE", "MSE"))
    spec = spec._replace(square=not row_scaled and rng.random() < 0.5)
    return spec.with_options(error, bool(error) and rng.random() < 0.5, row_scaled)


def draw_seeds(spec, count, device):
    return torch.randint(-(2**62), 2**62, (count,), device=device) if spec.stochastic else None


def draw(rng, *shape, device):
    """Rows of very different sizes."""
    x = torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(2).exp()
    return x.to(device, rng.choice(DTYPES))


@each_kind
def test_the_core_has_the_references_bytes(device, kind):
    rng = random.Random(0)
    for _ in range(40):
        spec, sizes = draw_spec(rng, kind), (0, 1, 15, 16, 48, 130, 300)
        x = draw(rng, rng.choice(sizes), rng.choice(sizes), device=device)
        x = rng.choice((x, x, x.T, x[:, 1:]))
        if x.numel() > 0:
            x[-1, 0] = rng.choice((0, 0, torch.nan, -torch.inf))
        seed = draw_seeds(spec, 1, device)
        theirs = reference.quantize(x.cpu(), spec, True, True, None if seed is None else seed.cpu())
        for _ in range(3 if x.is_cuda else 1):
            ours = native.quantize(x, spec, True, True, seed)
            assert_same([tensor.cpu() for tensor in ours.tensors()], theirs.tensors())
        for own, other in zip(ours, theirs, strict=True):
            values = native.dequantize(own, torch.float32).cpu()
            assert_same(values, reference.dequantize(other, torch.float32))


@each_kind
def test_grouped_casts_are_each_groups_own(device, kind):
    rng = random.Random(0)
    for _ in range(12):
        counts = torch.tensor(rng.choices((0, 1, 31, 128, 150), k=3), device=device)
        aligned, width = rng.random() < 0.5, rng.choice((8, 100, 144))
        rows = int((ceil_div(counts, BAND).sum() + 1) * BAND if aligned else counts.sum())
        groups, gather = grouped_native.make_groups(counts, rows, aligned), None
        x = draw(rng, 20 if aligned else rows, width, device=device)
        if aligned:
            gather = Gather(torch.randint(40, (rows,), dtype=torch.int32, device=device), 2)
        w = draw(rng, 3, rng.choice((24, 130)), width, device=device)
        w = w if aligned else [matrix.clone() for matrix in w]
        of_x, of_w = (draw_spec(rng, kind, is_x).with_layout("gemm") for is_x in (True, False))
        seeds = draw_seeds(of_x, 3, device)
        of_rows = grouped_reference.quantize_rows(x, groups, of_x, True, True, gather, seeds)
        of_weights = grouped_reference.quantize_weights(w, of_w, True, True, None, seeds)
        for _ in range(3 if x.is_cuda else 1):
            ours = grouped_native.quantize_rows(x, groups, of_x, True, True, gather, seeds)
            assert_same_copies(ours, of_rows, groups)
            ours = grouped_native.quantize_weights(w, of_w, True, True, None, seeds)
            assert_same_copies(ours, of_weights)


def test_four_over_six_rounds_finer_and_rows_keep_their_range():
    def error(x, **options):
        return relative_error(te.NVFP4Quantizer(**options)(x).dequantize()[1:], x[1:].double())

    x = torch.randn(256, 256)
    assert error(x, nvfp4_e4m3_max=0) == error(x) == pytest.approx(0.0951, rel=0.02)
    assert error(x, nvfp4_use_4over6=True, nvfp4_e4m3_max=256) == pytest.approx(0.0883, rel=0.02)
    assert error(x, nvfp4_use_4over6=True, nvfp4_4over6_err_mode="MSE") < 0.088
    x[0] *= 1e7
    assert error(x) == 1 and error(x, row_scaled_nvfp4=True) < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nvfp4_e4m3_max": 256}, "needs nvfp4_use_4over6"),
        ({"nvfp4_use_4over6": True, "nvfp4_e4m3_max": 300}, "nvfp4_e4m3_max is 300"),
        ({"nvfp4_4over6_err_mode": "mae"}, "nvfp4_4over6_err_mode"),
        ({"nvfp4_use_4over6": True, "stochastic_rounding": True}, "stochastic"),
        ({"row_scaled_nvfp4": True, "with_2d_quantization": True}, "2D"),
        ({"nvfp4_scale_search": True, "with_2d_quantization": True}, "2D"),
        ({"nvfp4_scale_search": True, "nvfp4_use_4over6": True}, "search does not go with"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        te.NVFP4Quantizer(**options)


def test_the_recipe_names_the_operands():
    x, w, dy = plan_for(RECIPES["both"])[:3]
    assert (x, w) == (x.with_options("MSE", True, True), w.with_options("MSE"))
    assert not dy.has_options
    x, w = plan_for(NVFP4BlockScaling(nvfp4_4over6="weights"))[:2]
    assert not x.has_options and w == w.with_options("MAE", True)
    with pytest.raises(ValueError, match="nvfp4_4over6 is 'gradients'"):
        NVFP4BlockScaling(nvfp4_4over6="gradients")


def test_a_tensor_keeps_its_options_in_a_pickle():
    options = {"nvfp4_use_4over6": True, "nvfp4_e4m3_max": 256, "row_scaled_nvfp4": True}
    tensor = te.NVFP4Quantizer(**options)(torch.randn(2, 10, 48))
    metadata = tensor.get_metadata()
    assert (metadata["amax_rowwise"].shape, metadata["amax_columnwise"].shape) == ((20,), (48,))
    assert_same(pickle.loads(pickle.dumps(tensor)).dequantize(), tensor.dequantize())


@pytest.mark.parametrize("use_256", ["all", "none"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_state_dict_keeps_its_values_with_or_without_four_over_six(use_256, step):
    layers = []
    for operands in ("none", "all"):
        recipe = NVFP4BlockScaling(nvfp4_4over6=operands, nvfp4_4over6_e4m3_use_256=use_256)
        with te.quantized_model_init(recipe=recipe):
            layers.append(te.Linear(64, 48))
    source, target = layers[::step]
    target.load_state_dict(source.state_dict())
    for loaded, saved in zip(target.weight.copies(), source.weight.copies(), strict=True):
        values = (quant.dequantize(copy, torch.float32) for copy in (loaded, saved))
        torch.testing.assert_close(*values, rtol=2**-21, atol=0)


def test_row_scaled_shards_join_to_the_whole():
    spec, x, counts = NVFP4.with_options("MAE", True, True), torch.randn(70, 40), [32, 38]
    whole = quant.quantize(x, spec)

    def cast(part):
        return quantize_part(
            part, spec, True, True, quant.NO_FUSION, lambda own: raise_to(own, whole.col.amax)
        )

    packed = torch.stack([shards.pack(cast(part), counts) for part in x.split(counts)])
    assert_same(shards.join(packed, counts, spec, 40, True, True).tensors(), whole.tensors())


def expected_results(x, w, bias, dy, recipe):
    """y, dx and dw in FP64, from the values of the copies. The transform cancels in dw."""
    x, w, dy = (
        [quant.dequantize(copy, torch.float32).double() for copy in quant.quantize(values, spec)]
        for values, spec in zip((x, w.detach(), dy), plan_for(recipe), strict=False)
    )
    return x[0] @ w[0].T + bias.detach(), dy[0] @ w[1], dy[1].T @ x[1]


@each_recipe
def test_a_layer_multiplies_the_copies_values(any_target, recipe):
    layer = te.Linear(80, 40, device=any_target)
    layer.bias.data.normal_()
    x, dy = torch.randn(48, 80, device=any_target), torch.randn(48, 40, device=any_target)
    x *= torch.rand_like(x[:, :1]) * torch.rand_like(x[:1])
    expected = expected_results(x, layer.weight, layer.bias, dy, recipe)
    for got, exact in zip(train_step(layer, x, recipe, dy), expected, strict=False):
        assert relative_error(got, exact) < 1e-5


@each_recipe
def test_a_grouped_layer_multiplies_each_groups_copies(device, recipe):
    counts, layer = [32, 0, 144], te.GroupedLinear(3, 64, 48, device=device)
    x, dy = torch.randn(176, 64, device=device), torch.randn(176, 48, device=device)
    x *= torch.rand_like(x[:, :1]) * torch.rand_like(x[:1])
    for group in range(3):
        getattr(layer, f"bias{group}").data.normal_()
    y, dx, *_ = train_step(layer, x, recipe, dy, lambda x: layer(x, counts))
    assert not layer.weight1.grad.any()
    for group, rows in ((0, slice(32)), (2, slice(32, None))):
        w, bias = getattr(layer, f"weight{group}"), getattr(layer, f"bias{group}")
        expected = expected_results(x[rows], w, bias, dy[rows], recipe)
        for got, exact in zip((y[rows], dx[rows], w.grad), expected, strict=True):
            assert relative_error(got, exact) < 1e-5


@pytest.mark.parametrize("override", [None, "dequantized"])
@pytest.mark.parametrize("kind", ["mlp", "moe"])
def test_a_tokens_result_does_not_depend_on_its_batch(device, kind, override):
    recipe = NVFP4BlockScaling(
        row_scaled_activation=True, nvfp4_4over6="all", backward_override=override
    )
    if kind == "mlp":
        model = te.LayerNormMLP(64, 96, activation="swiglu", device=device)
    else:
        model = te.MoE(64, 96, 4, 2, device=device)

    def forward(x):
        return model(x) if kind == "mlp" else model(x)[0]

    x, dy = torch.randn(2, 40, 64, device=device)
    got, exact = (train_step(model, x, each, dy, forward) for each in (recipe, None))
    assert 0.05 < relative_error(got[0], exact[0].double()) < 0.3
    for own, other in zip(got[1:], exact[1:], strict=True):
        assert other is None or relative_error(own, other.double()) < 0.45
    with te.autocast(recipe=recipe):
        assert relative_error(forward(x[:3]).detach(), got[0][:3].double()) < 1e-5


@pytest.mark.parametrize("recipe", [RECIPES["4over6"], NVFP4BlockScaling()], ids=["own", "default"])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_packed_weight_keeps_its_values_under_any_nvfp4_recipe(any_target, grouped, recipe):
    kind = functools.partial(te.GroupedLinear, 1) if grouped else te.Linear
    with te.quantized_model_init(recipe=RECIPES["4over6"]):
        layer = kind(64, 32, bias=False, device=any_target)
    forward = (lambda x: layer(x, [16])) if grouped else layer
    x = torch.randn(16, 64, device=any_target)
    w = next(layer.parameters()).detach().dequantize().double()
    assert relative_error(forward(x).detach(), x.double() @ w.T) < 1e-5
    rounded = quant.dequantize(quant.quantize(x, plan_for(recipe).x).row, torch.float32)
    y = train_step(layer, x, recipe, forward=forward)[0]
    assert relative_error(y, rounded.double() @ w.T) < 1e-5


def test_a_compiled_layer_has_the_same_bits(device):
    layer, x = te.Linear(64, 48, device=device), torch.randn(32, 64, device=device)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    expected = train_step(layer, x, RECIPES["both"])
    assert_same(train_step(layer, x, RECIPES["both"], forward=compiled), expected)
