"""Recipe x checkpoint x compile x capture: several steps of every layer give eager mode's bits."""

import copy
import functools

import pytest
import torch
from helpers import FIVE_RECIPES, assert_same, each_of_five, train_step
from layers import LAYERS, WIDTH, Experts, batch, each_layer, weights_of
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling

CHECKPOINTS = {
    "none": lambda function, x: function(x),
    "reentrant": functools.partial(te.checkpoint, preserve_rng_state=False),
    "hooks": functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False),
}
DELAYED = FIVE_RECIPES["delayed"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def block(device):
    """Every layer, without operations in between whose bits a compiler may change."""
    return torch.nn.Sequential(
        LAYERS["swiglu"](device=device),
        te.LayerNormLinear(WIDTH, 48, device=device),
        Experts(3, 48, 40, bias=False, device=device),
        te.Linear(40, WIDTH, device=device),
    )


def compiled(function, device):
    # Inductor takes seconds a graph on a CPU, where one test below tries it.
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend)


def arrange(model, run, compiling, device):
    inner = compiled(model, device) if compiling == "inside" else model

    def forward(x):
        return run(inner, x)

    return compiled(forward, device) if compiling == "outside" else forward


def assert_same_steps(model, step, recipe, rows=48):
    """step(x, dy) against eager mode, on growing inputs so that delayed scales move."""
    twin = copy.deepcopy(model)
    for growth in (1, 3, 9, 0.1):
        x, dy = (growth * tensor for tensor in batch(model, rows))
        assert_same(step(x, dy), train_step(twin, x, recipe, dy))
    assert_same(model.state_dict(), twin.state_dict())


def captured(model, step):
    """`step` as a CUDA graph, with the model's state as it was before the warm-up."""
    x, dy = batch(model)
    state, stream = copy.deepcopy(model.state_dict()), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(x, dy)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = step(x, dy)
    model.load_state_dict(state)

    def replay(new_x, new_dy):
        x.copy_(new_x), dy.copy_(new_dy)
        graph.replay()
        return results

    return replay


@each_of_five
@pytest.mark.parametrize("run", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("compiling", ["eager", "inside", "outside"])
def test_the_matrix(device, recipe, run, compiling):
    model = block(device)
    forward = arrange(model, run, compiling, device)

    def step(x, dy):
        return train_step(model, x, recipe, dy, forward)

    assert_same_steps(model, step, recipe)
    if device.type == "cuda":
        assert_same_steps(model, captured(model, step), recipe)


def test_inductor_with_delayed_scales(device):
    model = block(device)
    forward = torch.compile(model, fullgraph=True)
    assert_same_steps(model, lambda x, dy: train_step(model, x, DELAYED, dy, forward), DELAYED)


@pytest.mark.parametrize("how", ["compiled", "reentrant", "hooks"])
def test_a_delayed_autocast_inside(device, how):
    model = block(device)

    def inside(x):
        with te.autocast(recipe=DELAYED):
            return model(x)

    forward = (
        compiled(inside, device) if how == "compiled" else lambda x: CHECKPOINTS[how](inside, x)
    )

    def step(x, dy):
        model.zero_grad()
        y = forward(x := x.detach().requires_grad_())
        y.backward(dy)
        return [y.detach(), x.grad, *(p.grad for p in model.parameters())]

    assert_same_steps(model, step, DELAYED)


@pytest.mark.parametrize(
    ("run", "compiling"),
    [("none", "inside"), ("reentrant", "eager"), ("hooks", "eager"), ("hooks", "outside")],
)
@pytest.mark.parametrize("autocast_inside", [False, True])
def test_microbatches_in_flight_keep_their_own_scales(device, run, compiling, autocast_inside):
    model = block(device)
    twin, batches = copy.deepcopy(model), [[3**i * t for t in batch(model)] for i in range(3)]

    def quantized(function):
        def inside(x):
            with te.autocast(recipe=DELAYED):
                return function(x)

        return inside

    forward = arrange(
        quantized(model) if autocast_inside else model, CHECKPOINTS[run], compiling, device
    )
    if autocast_inside and compiling == "outside":  # the compiler's checkpoint takes no autocast
        forward = compiled(quantized(functools.partial(CHECKPOINTS[run], model)), device)
    for function in (forward if autocast_inside else quantized(forward), quantized(twin)):
        outputs = [function(x.requires_grad_()) for x, _ in batches]
        for y, (_, dy) in zip(outputs, batches, strict=True):
            y.backward(dy)
    assert_same(*([p.grad for p in m.parameters()] for m in (model, twin)))
    assert_same(model.state_dict(), twin.state_dict())


def used_in_two_checkpoints(layer, run, x):
    with te.autocast(recipe=DELAYED):
        return run(layer, 3 * run(layer, x))


def used_under_two_autocasts(layer, run, x):
    once = te.autocast(recipe=DELAYED)(layer)
    return run(lambda x: run(once, 3 * once(once(x))), x)


@pytest.mark.parametrize("use", [used_in_two_checkpoints, used_under_two_autocasts])
@pytest.mark.parametrize("run", ["reentrant", "hooks"])
def test_a_reused_layer_replays_each_use(device, use, run):
    def train(layer, run):
        torch.manual_seed(1)
        for growth in (1, 5, 0.1):
            x, dy = (growth * tensor for tensor in batch(layer))
            use(layer, CHECKPOINTS[run], x.requires_grad_()).backward(dy)
        return x.grad, layer.state_dict()

    layer = LAYERS["mlp"](device=device)
    assert_same(train(copy.deepcopy(layer), run), train(layer, "none"))


@each_of_five
def test_selective_checkpoints(device, recipe):
    def keep_products(context, operator, *args, **kwargs):
        keep = operator.overloadpacket is torch.ops.transformer_engine.gemm
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    model = block(device)
    contexts = functools.partial(create_selective_checkpoint_contexts, keep_products)
    forward = functools.partial(CHECKPOINTS["hooks"], model, context_fn=contexts)
    assert_same_steps(model, lambda x, dy: train_step(model, x, recipe, dy, forward), recipe)


def test_a_compiled_autocast_updates_the_scales_of_frozen_layers(device):
    layer = LAYERS["linear"](device=device).requires_grad_(False)
    twin = copy.deepcopy(layer)

    def quantized(layer, x):
        with te.autocast(recipe=DELAYED):
            return layer(x)

    forward = compiled(quantized, device)
    for growth, grad in ((1000, True), (1, False), (3000, True), (1, True), (1, True)):
        x = growth * batch(layer)[0]
        with torch.set_grad_enabled(grad):
            assert_same(forward(layer, x), quantized(twin, x))


def test_tied_weights_compile(device):
    layer = LAYERS["experts"](device=device)
    layer.weight2 = layer.weight0
    (x, dy), recipe = batch(layer), FIVE_RECIPES["mxfp8"]
    forward = compiled(layer, device)
    assert_same(train_step(layer, x, recipe, dy, forward), train_step(layer, x, recipe, dy))


def test_compiled_code_follows_the_recipe_and_serves_every_layer(device):
    layers = [LAYERS["mlp"](device=device) for _ in range(2)]
    forward = compiled(lambda layer, x: layer(x), device)

    def check(layer, recipe):
        run = functools.partial(forward, layer)
        assert_same_steps(layer, lambda x, dy: train_step(layer, x, recipe, dy, run), recipe)

    for recipe in FIVE_RECIPES.values():
        check(layers[0], recipe)
    with torch._dynamo.config.patch(error_on_recompile=True):
        check(layers[1], DELAYED)
        check(layers[0], DelayedScaling(margin=2, amax_history_len=7))


@each_layer
def test_one_graph_serves_every_batch_size(device, make):
    layer, recipe = make(device=device), FIVE_RECIPES["block"]
    forward = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (300, 200):
            x, dy = batch(layer, rows)
            got = train_step(layer, x, recipe, dy, forward)
            torch.testing.assert_close(got, train_step(layer, x, recipe, dy))


@each_layer
@pytest.mark.parametrize("packed", [False, True], ids=["main-grad", "packed"])
def test_weight_options_compile(device, make, packed):
    with te.quantized_model_init(packed, DELAYED):
        layer = make(device=device, fuse_wgrad_accumulation=not packed)
    twin, (x, dy) = copy.deepcopy(layer), batch(layer)
    for weight in [] if packed else weights_of(layer) + weights_of(twin):
        weight.main_grad = torch.ones_like(weight)
    forward = compiled(lambda x: layer(x, is_first_microbatch=False), device)
    for _ in range(2):
        assert_same(train_step(layer, x, DELAYED, dy, forward), train_step(twin, x, DELAYED, dy))
    if not packed:
        assert_same(*([w.main_grad for w in weights_of(m)] for m in (layer, twin)))
