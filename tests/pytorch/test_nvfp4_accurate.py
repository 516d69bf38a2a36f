"""NVFP4BlockScaling.accurate(): searched scales forward, and rotated GEMMs backward."""

import copy
import pickle

import pytest
import torch
from helpers import assert_same, mlp, train_step

import transformer_engine.pytorch as te
from transformer_engine.common.plan import plan_for
from transformer_engine.common.recipe import NVFP4BlockScaling
from transformer_engine.common.spec import NVFP4, NVFP4_ROTATED
from transformer_engine.pytorch import quant
from transformer_engine.pytorch.loss import chunks
from transformer_engine.pytorch.quant import native, reference
from transformer_engine.pytorch.quant.comparison import relative_error
from transformer_engine.pytorch.quant.interface import partner_seed

ACCURATE = NVFP4BlockScaling.accurate()
SEARCHED = NVFP4.with_options(searched=True)
FOR_WEIGHTS = plan_for(ACCURATE).w
DRAWS = 256


def rounded(x, spec=SEARCHED):
    return quant.dequantize(quant.quantize(x.detach(), spec, True, False).row, torch.float32)


def heavy_tailed(*shape, device):
    """Rows and columns of very different sizes, as activations and gradients have."""
    rows, cols = torch.randn(shape[0], 1).exp(), torch.randn(shape[1]).exp()
    return (torch.randn(shape) * rows * cols).to(device)


def assert_mean_converges(draws, exact):
    """The error of the mean of n unbiased draws is that of one draw over sqrt(n)."""
    draws, exact = torch.stack(draws).double(), exact.double()
    one = (draws - exact).square().sum((1, 2)).mean().sqrt() / exact.norm()
    assert 0.03 < one < 0.2
    assert relative_error(draws.mean(0), exact) < 1.25 * one / len(draws) ** 0.5


def test_the_recipe_takes_other_fields_and_refuses_4over6():
    assert NVFP4BlockScaling(nvfp4_scale_search="all", nvfp4_rotated_backward=True) == ACCURATE
    assert pickle.loads(pickle.dumps(ACCURATE)) == ACCURATE != NVFP4BlockScaling()
    assert plan_for(NVFP4BlockScaling.accurate(row_scaled_activation=True)).x.row_scaled
    assert plan_for(NVFP4BlockScaling.accurate(nvfp4_rotated_backward=False)).mixed is None
    with pytest.raises(ValueError, match="nvfp4_4over6 is 'all' and nvfp4_scale_search"):
        NVFP4BlockScaling.accurate(nvfp4_4over6="all")
    changed = NVFP4BlockScaling.accurate()
    changed.nvfp4_4over6 = "weights"
    with pytest.raises(ValueError, match="nvfp4_scale_search"), te.autocast(recipe=changed):
        pass


def test_the_search_rounds_finer_than_four_over_six(device):
    x = torch.randn(256, 256, device=device)
    once = te.NVFP4Quantizer(nvfp4_scale_search=True)(x).dequantize()
    assert relative_error(once, x.double()) == pytest.approx(0.0821, rel=0.02)  # 4over6: 0.0873


@pytest.mark.parametrize("shape", [torch.clone, torch.relu, torch.nn.functional.gelu, torch.tanh])
def test_the_search_does_not_shrink_values(device, shape):
    """Without its gain the ratio is 0.992."""
    x = shape(torch.randn(512, 512, device=device) * 0.7)
    assert float((rounded(x) * x).sum() / x.square().sum()) == pytest.approx(1, abs=0.002)


def test_the_searched_values_do_not_move_with_the_amax(device):
    x = torch.randn(64, 256, device=device).clamp(-4, 4)
    results = []
    for amax in (5.3, 5.4, 9.9, 10.5, 11, 100):
        x[0, 0] = amax
        results.append(rounded(x)[1:])
    for values in results[1:]:
        assert_same(values, results[0])


@pytest.mark.parametrize("row_scaled", [False, True])
def test_the_search_rounds_its_amax_up_to_a_power_of_two_of_its_range(device, row_scaled):
    largest, spec = 2688 * 2.0**116, NVFP4.with_options(row_scaled=row_scaled, searched=True)
    stored = {0: 0, 1: 1.3125, 1.3125: 1.3125, 1.3125 + 2**-23: 2.625, 2688: 2688, 2689: 5376}
    stored |= {largest * 0.75: largest, largest * 1.5: largest * 1.5, torch.inf: torch.inf}
    for amax, expected in stored.items():
        x = torch.full((1, 16), -amax, dtype=torch.float32, device=device)
        for backend in (native, reference):
            copies = backend.quantize(x, spec, True, True, None)
            assert {value for copy in copies for value in copy.amax.tolist()} == {expected}


def test_a_weight_keeps_its_values_when_it_is_cast_again(device):
    """The gain must not add up, and rounding may take the amax across a power of two."""
    for seed in range(96):
        torch.manual_seed(seed)
        w = torch.randn(16, 128, device=device).clamp(-2, 2) * 2 ** (seed / 96)
        w *= torch.rand_like(w) < (1, 0.3, 0.1)[seed % 3]
        once = rounded(w, FOR_WEIGHTS)
        assert_same(rounded(once, FOR_WEIGHTS), once)


def test_a_heavy_tailed_weight_keeps_its_values_too(device):
    once = rounded(heavy_tailed(64, 256, device=device).clamp(-30, 30), FOR_WEIGHTS)
    torch.testing.assert_close(rounded(once, FOR_WEIGHTS), once, rtol=2**-21, atol=0)


@pytest.mark.parametrize("largest", [43008, 43040, 63000, 65504])
def test_the_largest_fp16_inputs_stay_finite(device, largest):
    layer = te.Linear(128, 32, params_dtype=torch.float16, device=device)
    x = torch.randn(128, 128, device=device).half()
    x[0, 0], x[1, :16] = largest, torch.rand(16) * largest
    dy = torch.randn(128, 32, device=device).half() * 1e-3
    assert all(result.isfinite().all() for result in train_step(layer, x, ACCURATE, dy))
    assert_same(*(b.quantize(x, SEARCHED, True, True, None).tensors() for b in (native, reference)))


def rotated_products(a, b):
    draws = []
    for seed in torch.randint(2**62, (DRAWS, 1), device=a.device):
        of_a = quant.quantize(a, NVFP4_ROTATED, True, False, seed=seed).row
        of_b = quant.quantize(b.T, NVFP4_ROTATED, False, True, seed=partner_seed(seed)).col
        draws.append(quant.gemm(of_a, of_b, torch.float32, "default"))
    return draws


@pytest.mark.parametrize("kind", ["gaussian", "constant"])
def test_the_mean_of_a_rotated_gemm_converges(device, kind):
    a, b = torch.randn(2, 32, 200, device=device)
    a = a if kind == "gaussian" else torch.full_like(a, 0.7)
    assert_mean_converges(rotated_products(a, b), a @ b.T)


@pytest.mark.parametrize("kind", ["outliers", "sparse", "parallel"])
def test_the_bias_is_small_where_there_is_one(device, kind):
    """Signs give too few rotations of a run that a few values dominate, and parallel lines share
    their errors. Rounding to nearest would leave 0.13."""
    a, b = torch.randn(2, 32, 200, device=device)
    if kind == "outliers":
        a[:, [5, 150]] *= 300
    else:
        a = b if kind == "parallel" else a * (torch.rand_like(a) < 0.1)
    assert relative_error(torch.stack(rotated_products(a, b)).mean(0), (a @ b.T).double()) < 0.035


def test_the_mean_gradients_are_those_of_the_values_that_forward_multiplied(device):
    layer = te.Linear(72, 136, bias=False, device=device)
    x, dy = torch.randn(250, 72, device=device), torch.randn(250, 136, device=device)
    x, dy = x * heavy_tailed(1, 72, device=device), dy * torch.rand_like(dy[:, :1])
    ys, dxs, dws = zip(*(train_step(layer, x, ACCURATE, dy) for _ in range(DRAWS)), strict=True)
    assert (
        relative_error(ys[0], rounded(x).double() @ rounded(layer.weight, FOR_WEIGHTS).double().T)
        < 1e-5
    )
    assert_mean_converges(dxs, dy @ rounded(layer.weight, FOR_WEIGHTS))
    assert_mean_converges(dws, dy.T @ rounded(x))


def test_the_mean_gradients_of_each_group_converge(device):
    counts, layer = [40, 0, 140], te.GroupedLinear(3, 40, 48, bias=False, device=device)
    x, dy = torch.randn(180, 40, device=device), torch.randn(180, 48, device=device)
    steps = [train_step(layer, x, ACCURATE, dy, lambda x: layer(x, counts)) for _ in range(64)]
    _, dxs, *dws = zip(*steps, strict=True)
    assert not dws[1][0].any()
    for group, rows in ((0, slice(40)), (2, slice(40, None))):
        w = rounded(getattr(layer, f"weight{group}"), FOR_WEIGHTS)
        assert_mean_converges([dx[rows] for dx in dxs], dy[rows] @ w)
        assert_mean_converges(dws[group], dy[rows].T @ rounded(x[rows]))


def test_every_path_multiplies_the_same_operands(any_target):
    layer = te.Linear(80, 40, device=any_target)
    x, dy = torch.randn(50, 80, device=any_target), torch.randn(50, 40, device=any_target)
    torch.manual_seed(1)
    _, dx, dw, dbias = train_step(layer, x, ACCURATE, dy)
    torch.manual_seed(1)
    seed = quant.interface.draw_seed(any_target)

    def values(matrix, seed):
        copies = quant.quantize(matrix, NVFP4_ROTATED, seed=seed)
        return [quant.dequantize(each, torch.float32).double() for each in copies]

    multiplied = rounded(x), rounded(layer.weight, FOR_WEIGHTS)
    of_x, of_w = (values(each, partner_seed(seed))[1] for each in multiplied)
    dy_row, dy_col = values(dy, seed)
    assert relative_error(dx, dy_row @ of_w) < 1e-5
    assert relative_error(dw, dy_col.T @ of_x) < 1e-5
    torch.testing.assert_close(dbias, dy.sum(0))


@pytest.mark.parametrize("kind", ["mlp", "moe"])
def test_whole_blocks_are_closer_than_under_the_default_recipe(device, kind):
    if kind == "mlp":
        model = te.LayerNormMLP(128, 192, activation="swiglu", device=device)
    else:
        model = te.MoE(128, 96, 4, 2, device=device)

    def forward(x):
        return model(x) if kind == "mlp" else model(x)[0]

    x, dy = torch.randn(2, 256, 128, device=device)
    recipes = ACCURATE, NVFP4BlockScaling(), None
    steps = (train_step(model, x, recipe, dy, forward) for recipe in recipes)
    for ours, default, exact in zip(*steps, strict=True):
        if exact is not None and exact.dim() > 1:
            assert relative_error(ours, exact.double()) < relative_error(default, exact.double())


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_reaches_both_results(device, value):
    layer, x = te.Linear(32, 48, bias=False, device=device), torch.randn(16, 32, device=device)
    dy = torch.randn(16, 48, device=device)
    dy[3, 5] = value
    _, dx, dw = train_step(layer, x, ACCURATE, dy)
    assert not dx[3].isfinite().any() and not dw[5].isfinite().any()


@pytest.mark.parametrize("way", ["compiled", "te.checkpoint", "reentrant", "not reentrant"])
def test_other_ways_to_run_a_step_have_the_same_bits(device, way):
    model, x = mlp(device), torch.randn(40, 48, device=device)

    def under_recipe(x):
        with te.autocast(recipe=ACCURATE):
            return model(x)

    def checkpointed(x):
        if way == "te.checkpoint":
            return te.checkpoint(model, x)
        return torch.utils.checkpoint.checkpoint(under_recipe, x, use_reentrant=way == "reentrant")

    if way == "compiled":
        model = model[0]  # the compiler may draw several layers' seeds in another order
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    results = []
    for forward in (model, compiled if way == "compiled" else checkpointed):
        torch.manual_seed(1)
        results.append(train_step(model, x, ACCURATE, forward=forward))
    assert_same(*results)


def test_a_resumed_training_has_the_same_bits(device):
    def train(model, steps):
        for _ in range(steps):
            train_step(model, x, ACCURATE)
            torch.optim.SGD(model.parameters(), 0.01).step()

    generator = torch.cuda if device.type == "cuda" else torch
    model, resumed, x = mlp(device), mlp(device), torch.randn(40, 48, device=device)
    train(model, 2)
    weights, state = copy.deepcopy(model.state_dict()), generator.get_rng_state()
    train(model, 2)
    resumed.load_state_dict(weights)
    generator.set_rng_state(state)
    train(resumed, 2)
    assert_same(list(resumed.parameters()), list(model.parameters()))


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
def test_an_export_is_the_model_as_trained(device, tmp_path, layout):
    model, x = mlp(device), torch.randn(40, 48, device=device)
    te.export(model, tmp_path / "out", ACCURATE, layout)
    served = te.load(mlp(device), tmp_path / "out")
    with torch.no_grad(), te.autocast(recipe=ACCURATE):
        assert_same(served(x), model(x))


@pytest.mark.parametrize("option", ["searched", "rotated"])
def test_a_wrong_cast_is_caught_on_first_use(emulate, monkeypatch, option):
    def wrong(x, spec, *others):
        copies = right(x, spec, *others)
        if getattr(spec, option):
            copies.tensors()[0][0, 0] ^= 1
        return copies

    right, layer, x = native.quantize, te.Linear(32, 32, device="cpu"), torch.randn(8, 32)
    emulate(120)
    monkeypatch.setattr(native, "quantize", wrong)
    train_step(layer, x, NVFP4BlockScaling())
    with pytest.raises(RuntimeError, match="disagrees with the reference in: cast of"):
        train_step(layer, x, ACCURATE)


def test_the_fused_loss_takes_the_search_alone():
    x, w, target = torch.randn(8, 32), torch.randn(48, 32), torch.zeros(8, dtype=torch.int64)
    searched = NVFP4BlockScaling(nvfp4_scale_search="all")
    expected = torch.nn.functional.cross_entropy(rounded(x) @ rounded(w, FOR_WEIGHTS).T, target)
    torch.testing.assert_close(te.linear_cross_entropy(x, w, target, recipe=searched), expected)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_chunks_of_the_fused_loss_share_a_new_rotation(device, monkeypatch, is_frozen):
    """Three chunks of classes, or of tokens if the head is frozen. A token's target dominates its
    run, which leaves a bias of 0.03."""
    for limit in ("LOGITS_BY_CLASS", "LOGITS_BY_TOKEN", "MIN_CHUNK"):
        monkeypatch.setattr(chunks, limit, 256)
    x, w = torch.randn(600, 40, device=device), torch.randn(530, 40, device=device) / 8
    target = torch.randint(len(w), x.shape[:1], device=device)
    x[::256, 0], w[::256, 0] = 5, 0.6  # each chunk has the amax of all
    exact = rounded(x).requires_grad_(), rounded(w, FOR_WEIGHTS).requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact[0] @ exact[1].T, target)
    expected.backward()

    leaves = [each.requires_grad_() for each in ([x] if is_frozen else [x, w])]
    losses = [te.linear_cross_entropy(x, w, target, recipe=ACCURATE) for _ in range(16)]
    torch.testing.assert_close(losses[0], expected)
    draws = zip(*(torch.autograd.grad(loss, leaves) for loss in losses), strict=True)
    for own, other in zip(draws, exact, strict=False):
        assert 0.08 < relative_error(own[0], other.grad.double()) < 0.15
        assert relative_error(torch.stack(own).mean(0), other.grad.double()) < 0.05


def test_a_packed_weight_trains(device):
    with te.quantized_model_init(recipe=ACCURATE):
        layer = te.Linear(64, 48, bias=False, device=device)
    plain = te.Linear(64, 48, bias=False, device=device)
    plain.weight.data.copy_(layer.weight.dequantize())
    x, results = torch.randn(32, 64, device=device), []
    for each in (layer, plain):
        torch.manual_seed(1)
        results.append(train_step(each, x, ACCURATE))
    for own, other in zip(*results, strict=True):
        assert relative_error(own, other.double()) < 1e-5
