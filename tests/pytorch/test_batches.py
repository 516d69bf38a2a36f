"""Experts that run as one batch give the bits of experts that run one by one."""

import contextlib
import copy
import random

import pytest
import torch
from helpers import (
    RECIPES,
    assert_same,
    count_scales_as_started,
    each_of_five,
    each_recipe,
    train_step,
)
from layers import weights_of
from torch.testing._internal.logging_tensor import LoggingTensor
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.flop_counter import FlopCounterMode

import transformer_engine.pytorch as te
from transformer_engine.pytorch.linear import batches, experts, recordings
from transformer_engine.pytorch.quant import native

EXPERTS, WIDTH, HEIGHT = 6, 48, 32
SPLITS = [5, 0, 33, 1, 8, 5]
MXFP8 = RECIPES["mxfp8"]


def make_layer(device, width=WIDTH, height=HEIGHT, **options):
    layer = te.GroupedLinear(EXPERTS, width, height, device=device, **options)
    for name, parameter in layer.named_parameters():
        if name.startswith("bias"):
            parameter.data.normal_()
    return layer


def step(layer, recipe, splits=SPLITS, seed=0, wrap=lambda forward: forward, **options):
    """On data that follows from the seed. The results include any main_grad."""
    torch.manual_seed(seed)
    like = {"device": layer.weight0.device, "dtype": layer.weight0.dtype}
    x = torch.randn(sum(splits), layer.in_features, **like)
    dy = torch.randn(sum(splits), layer.out_features, **like)
    results = train_step(layer, x, recipe, dy, wrap(lambda x: layer(x, splits, **options)))
    return results + [w.main_grad.clone() for w in weights_of(layer) if hasattr(w, "main_grad")]


@pytest.fixture
def compare(monkeypatch):
    """compare(make, steps) runs steps(make()) both ways. Returns the batches that were launched."""
    count_scales_as_started(monkeypatch)

    def run(make, steps):
        torch.manual_seed(0)
        with monkeypatch.context() as patch:
            patch.setattr(experts, "has_recordings", lambda device: False)
            expected = steps(make())
        launches, launch = [], batches._launch
        monkeypatch.setattr(batches, "_launch", lambda *a: launches.append(launch(*a)))
        torch.manual_seed(0)
        assert_same(steps(make()), expected)
        return len(launches)

    return run


def three_steps(recipe, **options):
    return lambda layer: [step(layer, recipe, seed=seed, **options) for seed in range(3)]


@each_recipe
@pytest.mark.parametrize("sizes", [(WIDTH, HEIGHT, torch.bfloat16), (21, 37, torch.float32)])
def test_changing_routes(target, compare, recipe, sizes):
    counts = random.Random(0)
    routes = [SPLITS, *(counts.choices([0, 0, 1, 2, 7, 32, 130], k=EXPERTS) for _ in range(3))]
    routes.append([0, 0, 9, 0, 0, 0])

    def steps(layer):
        return [step(layer, recipe, splits, seed) for seed, splits in enumerate(routes)]

    launched = compare(lambda: make_layer(target, *sizes[:2], params_dtype=sizes[2]), steps)
    assert launched == 2 * (len(routes) - 1)


def test_a_new_count_needs_no_step_of_its_own(monkeypatch, target):
    layer, splits = make_layer(target), [3, 4, 0, 6, 7, 9]
    expected = step(copy.deepcopy(layer), MXFP8, splits)
    recordings.RECORDINGS.forget()
    step(layer, MXFP8)
    monkeypatch.setattr(native, "quantize", None)
    monkeypatch.setattr(native, "gemm", None)
    assert_same(step(layer, MXFP8, splits), expected)


@pytest.mark.parametrize("limit", [3, 6, 9])
def test_recordings_are_forgotten_at_the_limit(monkeypatch, target, compare, limit):
    monkeypatch.setattr(recordings, "MAX_REMEMBERED", limit)
    assert compare(lambda: make_layer(target), three_steps(MXFP8)) > 0
    assert sum(1 + len(known) for known in recordings.RECORDINGS.by_form.values()) <= limit


@each_of_five
@pytest.mark.parametrize("kind", ["cached", "packed"])
def test_given_copies_and_main_grads(target, compare, recipe, kind):
    def make():
        with te.quantized_model_init(enabled=kind == "packed", recipe=recipe):
            layer = make_layer(target, fuse_wgrad_accumulation=True)
        for weight in weights_of(layer):
            weight.main_grad = torch.full(weight.shape, torch.nan, device=target)
        return layer

    def steps(layer):
        return [step(layer, recipe, seed=n, is_first_microbatch=n % 2 == 0) for n in range(4)]

    assert compare(make, steps) == 5


def _give_main_grads(layer, place):
    flat = torch.zeros(EXPERTS * (WIDTH * HEIGHT + 1), device=layer.weight0.device)
    layer.fuse_wgrad_accumulation = True
    for index, weight in enumerate(weights_of(layer)):
        weight.main_grad = flat[place(index) :][: WIDTH * HEIGHT].view(weight.shape)


def _overwrite_one_main_grad(layer):
    _give_main_grads(layer, lambda index: index * WIDTH * HEIGHT)
    layer.weight2.overwrite_main_grad = True


def _overwrite_one_shared_main_grad(layer):
    _give_main_grads(layer, lambda index: 0)
    for weight in weights_of(layer):
        weight.overwrite_main_grad = True


def _restride_one_weight(layer):
    layer.weight2.data = layer.weight2.data.T.contiguous().T


def _freeze(layer, prefix):
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(not name.startswith(prefix))


# What is changed in a layer, and how many of three steps' six passes are then launched as a batch.
CHANGES = {
    "frozen weights": (lambda layer: _freeze(layer, "weight"), 4),
    "frozen biases": (lambda layer: _freeze(layer, "bias"), 4),
    "a frozen weight": (lambda layer: _freeze(layer, "weight2"), 0),
    "tied weights": (lambda layer: setattr(layer, "weight2", layer.weight0), 4),
    "other strides": (_restride_one_weight, 2),
    "kept inputs": (lambda layer: setattr(layer, "save_original_input", True), 0),
    "one main_grad for all": (lambda layer: _give_main_grads(layer, lambda index: 0), 2),
    "the same, overwritten": (_overwrite_one_shared_main_grad, 2),
    "odd main_grads": (lambda layer: _give_main_grads(layer, lambda i: i * (32 * 48 + 1)), 2),
    "an overwritten main_grad": (_overwrite_one_main_grad, 2),
}


@pytest.mark.parametrize("change, batched", CHANGES.values(), ids=CHANGES)
def test_experts_that_differ_are_not_mistaken(target, compare, change, batched):
    def make():
        layer = make_layer(target)
        change(layer)
        return layer

    assert compare(make, three_steps(MXFP8)) == batched


@pytest.mark.parametrize("grad", [False, True])
def test_inputs_with_other_strides_and_no_gradient(target, compare, grad):
    def steps(layer):
        values, results = torch.randn(2 * sum(SPLITS), WIDTH, device=target), []
        plain = values[: sum(SPLITS)]
        for x in (plain, values[::2], plain.T.contiguous().T, torch._neg_view(plain)) * 2:
            layer.zero_grad()
            with te.autocast(recipe=MXFP8), torch.set_grad_enabled(grad):
                y = layer(x, SPLITS)
            if grad:
                y.sum().backward()
            results.append([y.detach(), *(parameter.grad for parameter in layer.parameters())])
        return results

    assert compare(lambda: make_layer(target), steps) == (10 if grad else 3)


HOOKS = {
    "moved": (lambda t: t.cpu().clone(), None),
    "strided": (lambda t: torch.stack([t, t], -1)[..., 0], None),
    "wrapped": (lambda t: t, LoggingTensor),
}


@pytest.mark.parametrize("pack, wrap", HOOKS.values(), ids=HOOKS)
def test_saved_tensor_hooks(target, pack, wrap):
    layer, splits = make_layer(target), [5, 2, 33, 1, 8, 5]
    expected = [step(layer, RECIPES["nvfp4"], splits) for _ in range(2)][-1]
    with torch.autograd.graph.saved_tensors_hooks(pack, wrap or (lambda t: t.to(target))):
        assert_same(step(layer, RECIPES["nvfp4"], splits), expected)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_a_checkpoint_whose_passes_run_in_different_ways(target, mode):
    def wrap(forward):
        def run(x):
            with mode():
                return checkpoint(forward, x, use_reentrant=False)

        return run

    layer = make_layer(target)
    got = step(layer, MXFP8, wrap=wrap)
    assert_same(got, step(layer, MXFP8))


@each_of_five
def test_a_checkpoint_notices_that_its_second_pass_routes_differently(target, recipe):
    layer, routes = make_layer(target), iter([[32, 161, 64, 8, 0, 0], [33, 160, 64, 8, 0, 0]])
    x = torch.randn(265, WIDTH, device=target, requires_grad=True)
    with te.autocast(recipe=recipe):
        y = checkpoint(lambda x: layer(x, next(routes)), x, use_reentrant=False)
    with pytest.raises(CheckpointError, match="different metadata"):
        y.sum().backward()


@pytest.mark.parametrize("name", ["mxfp8", "delayed"])
def test_compiled_autograd_after_an_eager_forward(target, name):
    layer, x = make_layer(target), torch.randn(sum(SPLITS), WIDTH, device=target)
    twin = copy.deepcopy(layer)
    with te.autocast(recipe=RECIPES[name]):
        loss, twins_loss = layer(x, SPLITS).square().sum(), twin(x, SPLITS).square().sum()
    twins_loss.backward()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    assert_same([p.grad for p in layer.parameters()], [p.grad for p in twin.parameters()])


def test_a_retained_graph(target):
    layer, x = make_layer(target), torch.randn(sum(SPLITS), WIDTH, device=target).requires_grad_()
    with te.autocast(recipe=MXFP8):
        loss = layer(x, SPLITS).square().sum()
    first, *later = (
        torch.autograd.grad(loss, [x, *layer.parameters()], retain_graph=True) for _ in range(3)
    )
    assert_same(later, [first, first])


@each_recipe
def test_large_experts_on_a_stream_of_the_callers(gpu, fresh_choices, compare, recipe):
    """These kernels overlap, and outlast the host's work."""
    splits = [3001, 0, 4096, 517, 2222, 9000]
    with torch.cuda.stream(torch.cuda.Stream()):
        launched = compare(
            lambda: make_layer(gpu, 2048, 1024, params_dtype=torch.bfloat16),
            three_steps(recipe, splits=splits),
        )
    assert launched == 4
