"""Cached copies, main_grad, weights held in low precision, and the other kinds of backward pass."""

import copy
import dataclasses
import io

import pytest
import torch
from helpers import (
    FIVE_RECIPES,
    STEADY_RECIPES,
    assert_same,
    each_of_five,
    each_steady_recipe,
    train_step,
)
from layers import LAYERS, batch, each_layer, weights_of
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta

import transformer_engine.pytorch as te
from transformer_engine.common.plan import plan_for
from transformer_engine.common.recipe import MXFP8BlockScaling
from transformer_engine.pytorch import quant
from transformer_engine.pytorch.quant.comparison import relative_error

MXFP8 = STEADY_RECIPES["mxfp8"]


def microbatch(layer, x, dy, recipe, first):
    return train_step(layer, x, recipe, dy, lambda x: layer(x, is_first_microbatch=first))


CHANGES = {
    "in-place": lambda w: w.detach().mul_(2),
    "one-value-through-data": lambda w: w.data[3, 5].add_(1),
    "negated": lambda w: w.data.neg_(),
    "columns-reordered": lambda w: w.data.copy_(w.data.roll(4, 1)),
    "reassigned": lambda w: setattr(w, "data", w.data.flip(0)),
    "fused-adam": lambda w: torch.optim.AdamW([w], lr=0.01, fused=True).step(),
}


@each_layer
@each_steady_recipe
def test_a_cached_weight_never_goes_stale(device, make, recipe):
    layer = make(device=device, params_dtype=torch.bfloat16)
    x, dy = batch(layer)
    for first in (False, True, False):
        assert_same(microbatch(layer, x, dy, recipe, first), train_step(layer, x, recipe, dy))
    for change in CHANGES.values():
        change(weights_of(layer)[-1])
        assert_same(microbatch(layer, x, dy, recipe, False), train_step(layer, x, recipe, dy))
    assert_same(microbatch(layer, x, dy, MXFP8, False), train_step(layer, x, MXFP8, dy))


def test_an_unchanged_weight_is_not_cast_again(device):
    layer, recipe = LAYERS["linear"](device=device), FIVE_RECIPES["delayed"]
    x, _ = batch(layer)
    with te.autocast(recipe=recipe):
        outputs = [layer(x, True)]
        amaxes = layer.fp8_meta["scaling_fwd"].amax
        assert amaxes[1] == layer.weight.abs().max()
        amaxes.zero_()
        outputs.append(layer(x, False))
        assert amaxes[0] > 0 and amaxes[1] == 0
    assert_same(outputs[0], outputs[1])
    sum(outputs).sum().backward()  # the second call left the first one's copies alone


@each_layer
@pytest.mark.parametrize("recipe", [None, MXFP8, STEADY_RECIPES["current"]])
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
def test_gradients_accumulate_in_main_grad(any_target, make, recipe, offset):
    plain = make(device=any_target)
    layer = make(device=any_target, fuse_wgrad_accumulation=True)
    layer.load_state_dict(plain.state_dict())
    x, dy = batch(layer)
    expected = train_step(plain, x, recipe, dy)
    with pytest.raises(AttributeError, match="main_grad"):
        train_step(layer, x, recipe, dy)
    for weight in weights_of(layer):
        memory = weight.new_full((weight.numel() + offset,), torch.nan)
        weight.main_grad = memory[offset:].view(weight.shape)
    for first in (True, False, None, None):
        torch.testing.assert_close(microbatch(layer, x, dy, recipe, first)[:2], expected[:2])
    for weight, known in zip(weights_of(layer), weights_of(plain), strict=True):
        assert weight.grad is None
        torch.testing.assert_close(weight.main_grad, 4 * known.grad)


@pytest.mark.parametrize(
    "run", [lambda layer, *args: layer(*args), te.checkpoint], ids=["plain", "checkpoint"]
)
def test_a_weight_that_is_used_twice_overwrites_main_grad_once(device, run):
    layer = LAYERS["linear"](device=device, fuse_wgrad_accumulation=True)
    (x, dy), weight = batch(layer), layer.weight
    weight.main_grad = torch.full_like(weight, torch.nan)
    once = microbatch(layer, x, dy, MXFP8, True) and weight.main_grad.clone()
    train_step(layer, x, MXFP8, dy, lambda x: run(layer, x, True) + run(layer, x, True))
    torch.testing.assert_close(weight.main_grad, 2 * once)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def checkpointed(function, reentrant=False):
    return lambda *args: te.checkpoint(function, *args, use_reentrant=reentrant)


ARRANGEMENTS = {
    "eager": lambda function: function,
    "reentrant": lambda function: checkpointed(function, True),
    "hooks": checkpointed,
    "compiled": compiled,
    "compiled-in-checkpoint": lambda function: checkpointed(compiled(function), True),
    "checkpoint-in-compiled": lambda function: compiled(checkpointed(function)),
}


@pytest.mark.parametrize("how", ARRANGEMENTS)
def test_main_grad_holds_every_microbatch_in_any_order(device, how):
    layer = te.Linear(32, 32, fuse_wgrad_accumulation=True, device=device)
    plain, xs = copy.deepcopy(layer), torch.randn(3, 16, 32, device=device)
    plain.fuse_wgrad_accumulation = False
    train_step(plain, xs, None, forward=lambda x: plain(plain(plain(x))))
    layer.weight.main_grad = torch.full_like(layer.weight, torch.nan)
    run = ARRANGEMENTS[how](lambda x, first: layer(layer(layer(x, first), first)))
    for index, x in enumerate(xs):
        run(x.clone().requires_grad_(), index == 0).sum().backward()
    torch.testing.assert_close(layer.weight.main_grad, plain.weight.grad)
    if how.endswith("compiled") and not hasattr(
        ViewAndMutationMeta, "num_tensors_saved_with_no_vc_check"
    ):
        return  # older compilers raise if main_grad changes between a forward and its backward
    for order in ([[0], [1], [2]], [[2], [0], [1]], [[0, 1, 2]]):
        before = layer.weight.main_grad.clone()
        losses = [run(x.clone().requires_grad_(), i == 0).sum() for i, x in enumerate(xs)]
        assert_same(layer.weight.main_grad, before)
        for together in order:
            sum(losses[index] for index in together).backward()
            with torch.no_grad():
                run(xs[0].clone().requires_grad_(), True)  # an evaluation begins no step
        torch.testing.assert_close(layer.weight.main_grad, plain.weight.grad)


@each_layer
def test_only_a_pass_that_asks_for_the_weights_writes_main_grad(device, make):
    layer = make(device=device, fuse_wgrad_accumulation=True)
    (x, dy), weights = batch(layer), weights_of(layer)
    for weight in weights:
        weight.main_grad = torch.zeros_like(weight)
    microbatch(layer, x, dy, MXFP8, True)
    once = [weight.main_grad.clone() for weight in weights]
    with te.autocast(recipe=MXFP8):
        y = layer(x.requires_grad_())
    torch.autograd.grad(y, x, dy, retain_graph=True)
    assert_same([weight.main_grad for weight in weights], once)
    torch.autograd.grad(y, weights, dy, allow_unused=True)
    torch.testing.assert_close([weight.main_grad / 2 for weight in weights], once)


def test_the_next_steps_forward_may_precede_the_last_backward(device):
    layer = te.Linear(4, 4, fuse_wgrad_accumulation=True, device=device)
    layer.weight.main_grad, x = torch.zeros_like(layer.weight), torch.ones(1, 4, device=device)
    layer(x, True).sum().backward()
    last, following = layer(2 * x, False), layer(8 * x, True)
    for y, expected in ((last, 3), (following, 8)):
        y.sum().backward()
        assert (layer.weight.main_grad == expected).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(64, 64), (100, 6), (3, 200)])
def test_the_cache_notices_signs_and_order(device, dtype, shape):
    layer = te.Linear(shape[1], shape[0], params_dtype=dtype, device=device)
    x, data = torch.randn(8, shape[1], dtype=dtype, device=device), layer.weight.data
    changes = [
        *(row.neg_ for row in data[:12]),
        *(column.neg_ for column in data.T[:12]),
        data[1:, 3::4].neg_,
        lambda: data[1].copy_(data[1].roll(4)),
        lambda: data[1:].copy_(data[1:].flip(0)),
    ]
    with te.autocast():
        layer(x, is_first_microbatch=True)
        for change in changes:
            change()
            assert_same(layer(x, is_first_microbatch=False), layer(x))


@pytest.mark.parametrize("recipe", [None, MXFP8])
def test_main_grad_as_megatron_uses_it(device, recipe):
    layer = LAYERS["linear"](
        device=device, params_dtype=torch.bfloat16, fuse_wgrad_accumulation=True
    )
    weight, (x, dy) = layer.weight, batch(layer)
    weight.main_grad = torch.full(weight.shape, 4096.0, device=device)
    weight.grad_added_to_main_grad, weight.zero_out_wgrad = False, True
    train_step(layer, x, recipe, dy)
    assert weight.grad_added_to_main_grad and not weight.grad.any()
    # In BF16 nothing of the gradient would be left beside 4096.
    assert relative_error(weight.main_grad - 4096, dy.double().T @ x.double()) < 0.06
    weight.main_grad = weight.main_grad[1:]
    with pytest.raises(ValueError, match="main_grad is"):
        train_step(layer, x, recipe, dy)


@each_layer
@each_of_five
def test_packed_weights_give_the_bits_of_cast_ones(any_target, make, recipe):
    torch.manual_seed(1)
    plain = make(device=any_target)
    torch.manual_seed(1)
    with te.quantized_model_init(recipe=recipe, preserve_high_precision_init_val=True):
        layer = make(device=any_target)
    for weight, known in zip(weights_of(layer), weights_of(plain), strict=True):
        assert isinstance(weight, te.QuantizedTensor) and isinstance(weight, torch.nn.Parameter)
        assert_same(weight.get_high_precision_init_val(), known.detach().cpu())
        assert_same(copy.deepcopy(weight).get_high_precision_init_val(), known.detach().cpu())
        weight.clear_high_precision_init_val()
        assert weight.get_high_precision_init_val() is None

    x, dy = batch(layer)
    for _ in range(2):  # a delayed scale settles on the one that a packed weight has
        expected, got = train_step(plain, x, recipe, dy), train_step(layer, x, recipe, dy)
    if recipe.delayed() and isinstance(layer, te.LayerNormMLP):
        assert relative_error(got[0], expected[0]) < 0.06  # its first step left other amaxes
    else:
        assert_same(got, expected)
    plain.load_state_dict(layer.state_dict())
    torch.testing.assert_close(train_step(layer, x, None, dy), train_step(plain, x, None, dy))


@each_of_five
def test_packed_weights_stay_packed(device, recipe):
    with te.fp8_model_init(recipe=recipe):
        layer, lazy = te.Linear(256, 128, device="cpu"), te.Linear(256, 128, device="meta")
        with torch.no_grad():
            lean = te.Linear(256, 128, device=device)
    layer.weight.note = "kept"
    layer.to(device, torch.bfloat16)
    assert isinstance(layer.weight, te.QuantizedTensor) and layer.weight.note == "kept"
    assert layer.weight.dtype == torch.bfloat16 and layer.weight.device == device

    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    lazy.to_empty(device=device).bfloat16().load_state_dict(torch.load(file, weights_only=True))
    x = torch.randn(9, 256, device=device).bfloat16()
    results = [train_step(other, x, recipe) for other in (copy.deepcopy(layer), lazy, layer)]
    assert_same(results[:2], results[1:])

    with te.autocast(recipe=recipe):
        y = layer(x)
    layer.to(device)  # changes nothing, so the graph still leads to the weight
    y.sum().backward()
    lazy.load_state_dict({"weight": layer.weight.dequantize(), "bias": layer.bias}, assign=True)
    assert isinstance(lazy.weight, te.QuantizedTensor) and lazy.weight.requires_grad

    assert sum(t.nbytes for t in lean.weight.copies().tensors()) < 1.05 * lean.weight.numel()
    assert train_step(lean, x.float(), recipe)[1].any()
    other = STEADY_RECIPES["nvfp4"] if recipe is MXFP8 else MXFP8
    with pytest.raises(ValueError, match="same recipe"):
        train_step(layer, x, other)


@each_steady_recipe
@pytest.mark.parametrize("override", ["high_precision", "dequantized"])
def test_backward_override(device, recipe, override):
    layer = LAYERS["linear"](device=device)
    x, dy = batch(layer)
    y, dx, dw, _ = train_step(layer, x, dataclasses.replace(recipe, backward_override=override), dy)
    assert_same(y, train_step(layer, x, recipe, dy)[0])
    w = layer.weight.detach()
    if override == "dequantized":
        plan = plan_for(recipe)
        x, w = (
            quant.dequantize(quant.quantize(values, spec).row, torch.float32)
            for values, spec in ((x, plan.x), (w, plan.w))
        )
    assert relative_error(dx, dy @ w) < 1e-5 and relative_error(dw, dy.T @ x) < 1e-5


@each_layer
def test_backward_override_in_every_layer(device, make, monkeypatch):
    monkeypatch.setenv("NVTE_BACKWARD_OVERRIDE", "high_precision")
    layer = make(device=device)
    x, dy = batch(layer)
    exact, quantized = (train_step(layer, x, recipe, dy) for recipe in (None, MXFP8))
    y, dx, *_ = train_step(layer, x, MXFP8BlockScaling(), dy)
    assert relative_error(y, quantized[0]) < 3e-3
    assert relative_error(dx, exact[1]) < 0.7 * relative_error(quantized[1], exact[1])


@each_steady_recipe
@pytest.mark.parametrize("name", ["linear", "experts"])
def test_the_original_input_can_be_kept(device, recipe, name):
    layer = LAYERS[name](device=device)
    x, dy = batch(layer)
    expected = train_step(layer, x, recipe, dy)
    layer.save_original_input = True
    assert_same(train_step(layer, x, recipe, dy), expected)
    with te.autocast(recipe=recipe):
        y = layer(x)
    assert x.data_ptr() in [t.data_ptr() for t in y.grad_fn.saved_tensors if t is not None]
