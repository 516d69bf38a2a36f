"""Recipes under checkpointing, compilation, tracing and graph capture."""

import copy
import dataclasses
import functools
import gc
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import RECIPES, STEADY_RECIPES, assert_same, each_steady_recipe, mlp, train_step
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import transformer_engine
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import NVFP4BlockScaling
from transformer_engine.common.spec import NVFP4
from transformer_engine.pytorch import quant
from transformer_engine.pytorch.quant.operators import flatten, spec_to_text
from transformer_engine.pytorch.runtime.operators import OVERLOAD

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
    assert_trains_alike(
        model, compiled(forward) if how == "compile-outside" else forward, recipes, device
    )


def no_checkpoint(function, *args):
    return function(*args)


def ends_in_another_autocast(first, last, inner, x):
    hidden = first(x)
    with te.autocast(recipe=NVFP4BlockScaling(True, True, True)):
        return last(hidden)


def one_layer_under_two_settings(first, last, inner, x):
    with te.autocast(enabled=False):
        hidden = first(x)
    return last(hidden + first(x))


def a_layer_without_gradients(first, last, inner, x):
    with torch.no_grad():
        gate = first(x.detach())
    return last(first(x).detach() * gate) * x + first(x).sum()


def an_inner_checkpoint_comes_first(first, last, inner, x):
    return last(inner(first, x))


def an_autocast_between_checkpoints(first, last, inner, x):
    with te.autocast(recipe=MXFP8):
        hidden = inner(first, x.sin())
    return last(hidden)


REGIONS = [ends_in_another_autocast, one_layer_under_two_settings, a_layer_without_gradients]
NESTED_REGIONS = [an_inner_checkpoint_comes_first, an_autocast_between_checkpoints]


@each_checkpoint
@pytest.mark.parametrize("compile_first", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("region", REGIONS + NESTED_REGIONS)
def test_unusual_regions(device, run, region, compile_first):
    model, x = mlp(device), torch.randn(40, 48, device=device)
    first = compiled(model[0]) if compile_first else model[0]

    def step(outer, inner):
        forward = functools.partial(outer, functools.partial(region, first, model[2], inner))
        return train_step(model, x, STEADY_NVFP4, forward=forward)

    expected = step(no_checkpoint, no_checkpoint)
    for inner in CHECKPOINTS.values() if region in NESTED_REGIONS else [None]:
        assert_same(step(run, inner), expected)


@each_checkpoint
def test_what_happens_before_backward_does_not_matter(any_target, run):
    model, x = mlp(any_target), torch.randn(40, 48, device=any_target, requires_grad=True)
    expected = train_step(model, x, MXFP8)[1]
    with te.autocast(recipe=MXFP8):
        y = run(model, x)
    te.set_matmul_precision("exact")
    with te.autocast(recipe=STEADY_NVFP4), ThreadPoolExecutor(1) as other_thread:
        run(model, x)
        other_thread.submit(y.sum().backward).result()
    assert_same(x.grad, expected)


def recompute(context, dy):
    x = context.saved_tensors[0].detach().requires_grad_()
    with torch.enable_grad():
        context.function(x).backward(dy)
    return None, x.grad


def remember(context, inputs, output=None):
    context.function = inputs[0]
    context.save_for_backward(inputs[1])


def oddly_named(self, function, x):
    remember(self, (function, x))
    return function(x)


def drops_its_context(context, function, x):
    remember(context, (function, x))
    del context
    return function(x)


OWN_CHECKPOINTS = {
    "other-names": {"forward": oddly_named},
    "decorated": {"forward": torch.amp.custom_fwd(oddly_named, device_type="cpu")},
    "dropped-context": {"forward": drops_its_context},
    "setup-context": {"forward": lambda function, x: function(x), "setup_context": remember},
}


@pytest.mark.parametrize("methods", OWN_CHECKPOINTS.values(), ids=OWN_CHECKPOINTS)
def test_a_users_own_checkpoint_follows_the_recipe(device, methods):
    members = {name: staticmethod(f) for name, f in (methods | {"backward": recompute}).items()}
    run = type("Recompute", (torch.autograd.Function,), members).apply
    model, x = mlp(device), torch.randn(40, 48, device=device)
    twin = copy.deepcopy(model)

    def nested(x):
        return run(model[2], run(lambda x: model[1](run(model[0], x)), x))

    for growth, recipe in enumerate([STEADY_NVFP4, None, *[RECIPES["delayed"]] * 3], 1):
        got = train_step(model, growth * x, recipe, forward=nested)
        assert_same(got, train_step(twin, growth * x, recipe))


@each_checkpoint
def test_pinning_keeps_nothing_alive(run):
    model, x = mlp("cpu"), torch.randn(40, 48, requires_grad=True) * 2
    with te.autocast(recipe=MXFP8):
        y = run(model, x)
    alive = weakref.ref(x)
    gc.disable()
    try:
        del x, y
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("input_gradient", [True, False])
def test_te_checkpoint_takes_keywords_and_returns_containers(reentrant, input_gradient):
    model, x = mlp("cpu"), torch.randn(40, 48, requires_grad=input_gradient)
    expected = train_step(model, x, MXFP8)[2:]
    model.zero_grad()
    with te.autocast(recipe=MXFP8):
        y = te.checkpoint(lambda *, data: {"y": model(data)}, data=x, use_reentrant=reentrant)["y"]
    y.sum().backward()
    assert_same([p.grad for p in model.parameters()], expected)
    assert not te.checkpoint(model.requires_grad_(False), x.detach()).requires_grad


@dataclasses.dataclass(frozen=True)
class Outputs:
    hidden: list
    label: str


def test_te_checkpoint_returns_dataclasses_with_their_gradients():
    model, x = mlp("cpu"), torch.randn(40, 48)

    def residual(x):
        (outputs,) = te.checkpoint(lambda x: [Outputs([model(x)], "a")], x)
        assert outputs.label == "a"
        return x + outputs.hidden[0]

    expected = train_step(model, x, MXFP8, forward=lambda x: x + model(x))
    assert_same(train_step(model, x, MXFP8, forward=residual), expected)


def test_a_hook_may_restride_what_is_saved(any_target):
    model, x = te.Linear(48, 80, device=any_target), torch.randn(40, 48, device=any_target)
    expected = [train_step(model, x, STEADY_NVFP4) for _ in range(3)][-1]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous().t(), lambda t: t):
        assert_same(train_step(model, x, STEADY_NVFP4)[:3], expected[:3])


def test_transforms_that_would_skip_the_kernels_are_refused():
    layer, x = te.Linear(8, 8, device="cpu"), torch.ones(2, 8)
    with te.autocast(), torch.no_grad():
        for attempt in (
            torch.vmap(layer),
            lambda x: torch.func.jvp(layer, (x,), (x,)),
            lambda x: torch.jit.trace(layer, x),
        ):
            with pytest.raises(NotImplementedError, match="a quantized layer does not support"):
                attempt(x)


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


def test_a_graph_break_inside_an_autocast_and_a_users_own_checkpoint(device):
    model, x = mlp(device), torch.randn(40, 48, device=device)

    def broken(x):
        hidden = model[1](model[0](x))
        torch._dynamo.graph_break()
        return model[2](hidden)

    class Recompute(torch.autograd.Function):
        forward = staticmethod(oddly_named)
        backward = staticmethod(recompute)

    @torch.compile(backend="aot_eager")
    def forward(x):
        with te.autocast(recipe=STEADY_NVFP4):
            return Recompute.apply(broken, x)

    expected = train_step(model, x, STEADY_NVFP4)
    for _ in range(2):
        assert_same(train_step(model, x, None, forward=forward), expected)


@each_steady_recipe
def test_one_graph_serves_every_batch_size(device, recipe):
    model = mlp(device)
    forward = compiled(model, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        # PyTorch compiles a size of 1 apart, which up to 128 rows make of block FP8's scales.
        for rows in (45, 70, 200) if recipe.float8_block_scaling() else (7, 33, 200):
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
    copy = flatten(quant.quantize(x, NVFP4).row)
    out = torch.zeros(20, 20, device=device)
    for op, arguments in (
        (ops.quantize, (x, spec_to_text(NVFP4), True, True, None)),
        (ops.dequantize, (torch.float16, *copy)),
        (ops.gemm, (torch.float32, "default", None, *copy, *copy)),
        (ops.gemm_into, (out, "default", None, 1.0, 1.0, *copy, *copy)),
    ):
        assert set(torch.library.opcheck(getattr(op, OVERLOAD), arguments).values()) == {"SUCCESS"}


def test_compiled_graphs_name_the_release():
    """Or the compiler's cache on disk would serve them with code for an earlier one."""
    graphs, layer = [], te.Linear(32, 32, device="cpu").requires_grad_(False)

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    torch.compiler.reset()
    with te.autocast(recipe=MXFP8):
        torch.compile(layer, fullgraph=True, backend=backend)(torch.ones(4, 32))
    assert f"transformer_engine.quantize.{OVERLOAD}(" in graphs[0]
    assert OVERLOAD[1:].split("_") == re.split(r"\W", transformer_engine.__version__)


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
