"""Recipes under checkpointing, compilation, tracing and graph capture."""

import functools

import pytest
import torch
from helpers import RECIPES, STEADY_RECIPES, assert_same, each_steady_recipe, mlp, train_step
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import NVFP4BlockScaling
from transformer_engine.common.spec import NVFP4
from transformer_engine.pytorch import kernels
from transformer_engine.pytorch.kernels.operators import flatten, spec_to_text

CHECKPOINTS = {
    f"{name}-{'reentrant' if reentrant else 'hooks'}": functools.partial(
        run, use_reentrant=reentrant
    )
    for name, run in (("te", te.checkpoint), ("torch", checkpoint))
    for reentrant in (True, False)
}
each_checkpoint = pytest.mark.parametrize("run", CHECKPOINTS.values(), ids=CHECKPOINTS)
MXFP8, STEADY_NVFP4 = STEADY_RECIPES["mxfp8"], STEADY_RECIPES["nvfp4"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def assert_trains_alike(model, forward, recipes, device):
    for recipe in recipes:
        x, dy = torch.randn(2, 40, 48, device=device)
        assert_same(train_step(model, x, recipe, dy, forward), train_step(model, x, recipe, dy))


@each_checkpoint
@pytest.mark.parametrize("how", ["eager", "nested", "compile-outside", "compile-inside"])
def test_checkpoints_change_no_bit(device, run, how):
    model = mlp(device)
    inner = {"nested": functools.partial(run, model), "compile-inside": compiled(model)}.get(
        how, model
    )

    def forward(x):
        return run(inner, x)

    recipes = [None, MXFP8, MXFP8, STEADY_NVFP4, None]
    if how == "nested" and run.func is checkpoint:
        recipes = [MXFP8] * 3  # a change of recipe may be refused there
    assert_trains_alike(
        model, compiled(forward) if how == "compile-outside" else forward, recipes, device
    )


@each_checkpoint
def test_an_autocast_inside_the_checkpoint(device, run):
    model = mlp(device)

    def mixed(x):
        hidden = model[0](x)
        with te.autocast(recipe=STEADY_NVFP4):
            return model[2](hidden)

    x = torch.randn(40, 48, device=device)
    for recipe in (None, MXFP8):
        expected = train_step(model, x, recipe, forward=mixed)
        assert_same(train_step(model, x, recipe, forward=lambda x: run(mixed, x)), expected)


@each_checkpoint
def test_another_forward_before_backward_is_right_or_refused(device, run):
    model, x = mlp(device), torch.randn(40, 48, device=device, requires_grad=True)
    expected = train_step(model, x, MXFP8)[1]

    def gradient_after(interruption):
        x.grad = None
        with te.autocast(recipe=MXFP8):
            y = run(model, x)
        with interruption:
            model(x)
        y.sum().backward()
        return x.grad

    assert_same(gradient_after(torch.no_grad()), expected)
    if run.func is te.checkpoint:
        assert_same(gradient_after(te.autocast(recipe=STEADY_NVFP4)), expected)
    else:
        with pytest.raises(RuntimeError, match=r"Use te\.checkpoint"):
            gradient_after(te.autocast(recipe=STEADY_NVFP4))


@pytest.mark.parametrize("reentrant", [True, False])
def test_te_checkpoint_takes_keywords_and_inputs_without_gradients(reentrant):
    model, x = mlp("cpu"), torch.randn(40, 48)
    expected = train_step(model, x, MXFP8)[2:]
    model.zero_grad()
    with te.autocast(recipe=MXFP8):
        y = te.checkpoint(lambda *, data: model(data), data=x, use_reentrant=reentrant)
    y.sum().backward()
    assert_same([p.grad for p in model.parameters()], expected)


def test_compiled_code_follows_a_change_of_recipe(device):
    model = mlp(device)
    assert_trains_alike(model, compiled(model), [MXFP8, STEADY_NVFP4, None, MXFP8], device)


def test_autocast_inside_compiled_code(device):
    model, x = mlp(device), torch.randn(40, 48, device=device)

    def forward(x):
        with te.fp8_autocast(recipe=NVFP4BlockScaling(disable_stochastic_rounding=True)):
            return model(x)

    expected = train_step(model, x, STEADY_NVFP4)
    assert_same(train_step(model, x, None, forward=compiled(forward)), expected)


@each_steady_recipe
def test_one_graph_serves_every_batch_size(device, recipe):
    model = mlp(device)
    forward = compiled(model, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (7, 33, 200):
            x = torch.randn(3, rows, 48, device=device)
            assert_same(train_step(model, x, recipe, forward=forward), train_step(model, x, recipe))


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_inductor(device, name):
    layer = te.Linear(100, 72, device=device, bias=False)
    x, dy = torch.randn(2, 25, 100, device=device), torch.randn(2, 25, 72, device=device)
    forward = torch.compile(layer, fullgraph=True)
    first, second = (train_step(layer, x, RECIPES[name], dy, forward) for _ in range(2))
    eager = train_step(layer, x, RECIPES[name], dy)
    if name == "mxfp8":
        assert_same(first, eager)
    else:
        assert_same(first[0], eager[0])
        assert 0 < (first[2] - second[2]).norm() < 0.25 * eager[2].norm()  # fresh random bits


@each_steady_recipe
def test_make_fx_records_the_kernels(device, recipe):
    layer = te.Linear(48, 32, device=device).requires_grad_(False)
    x, other = torch.randn(2, 16, 48, device=device)
    with te.autocast(recipe=recipe):
        assert_same(make_fx(layer)(x)(other), layer(other))


def test_operators_keep_their_contracts(device):
    x, ops = torch.randn(20, 40, device=device), torch.ops.transformer_engine
    copy = flatten(kernels.quantize(x, NVFP4).row)
    out = torch.zeros(20, 20, device=device)
    for op, arguments in (
        (ops.quantize, (x, spec_to_text(NVFP4), True, True, None)),
        (ops.dequantize, (torch.float16, *copy)),
        (ops.gemm, (torch.float32, "default", None, *copy, *copy)),
        (ops.gemm_into, (out, "default", None, 1.0, 1.0, *copy, *copy)),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("how", ["plain", "checkpoint", "compiled"])
@pytest.mark.parametrize(
    "recipe", [MXFP8, STEADY_NVFP4, RECIPES["nvfp4"]], ids=["mxfp8", "nvfp4", "sr"]
)
def test_cuda_graph(gpu, recipe, how):
    model, (x, dy) = mlp(gpu), torch.randn(2, 40, 48, device=gpu)
    forward = {
        "plain": model,
        "checkpoint": functools.partial(te.checkpoint, model, preserve_rng_state=False),
        "compiled": compiled(model),
    }[how]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train_step(model, x, recipe, dy, forward)
    with torch.cuda.graph(graph, stream=stream):
        captured = train_step(model, x, recipe, dy, forward)

    x.normal_(std=30)
    graph.replay()
    first = [t.clone() for t in captured]
    graph.replay()
    eager = train_step(model, x, recipe, dy)
    if recipe is RECIPES["nvfp4"]:
        assert_same(first[0], eager[0])
        assert not torch.equal(first[1], captured[1])
    else:
        assert_same(first, eager)


@each_steady_recipe
def test_streams_do_not_disturb_each_other(gpu, recipe):
    layer = te.Linear(1024, 1000, device=gpu).requires_grad_(False)
    inputs = torch.randn(4, 2048, 1024, device=gpu)
    with te.autocast(recipe=recipe):
        expected, outputs = [layer(x) for x in inputs], []
        torch.cuda.synchronize()
        for x in inputs:
            with torch.cuda.stream(torch.cuda.Stream()):
                outputs.append(layer(x))
    torch.cuda.synchronize()
    assert_same(outputs, expected)
