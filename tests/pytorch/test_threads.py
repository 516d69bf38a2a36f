"""Each thread has its own autocast, which the threads that PyTorch starts for it inherit."""

import contextlib
import copy
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from helpers import FIVE_RECIPES, assert_same, mlp, train_step

import transformer_engine.pytorch as te
from transformer_engine.pytorch.quantization import FP8GlobalStateManager
from transformer_engine.pytorch.runtime.state import STATE

MXFP8, NVFP4, DELAYED = (FIVE_RECIPES[name] for name in ("mxfp8", "nvfp4", "delayed"))
CURRENT = FIVE_RECIPES["current"]


@pytest.fixture
def elsewhere():
    """Calls a function in another thread, always the same."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda function, *args: thread.submit(function, *args).result()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_each_thread_has_its_own_autocast(device, elsewhere, compiled):
    layer, x = te.Linear(64, 48, device=device), torch.randn(16, 64, device=device)
    plain, mxfp8, nvfp4 = (train_step(layer, x, recipe)[0] for recipe in (None, MXFP8, NVFP4))
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    theirs = te.autocast(recipe=NVFP4)
    with te.autocast(recipe=MXFP8):
        assert_same([run(x), elsewhere(run, x)], [mxfp8, plain])
        elsewhere(theirs.__enter__)
        assert_same([run(x), elsewhere(run, x)], [mxfp8, nvfp4])
    assert_same([run(x), elsewhere(run, x)], [plain, nvfp4])
    elsewhere(theirs.__exit__)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_forced_attention_backend_holds_for_its_thread_and_its_checkpoints(elsewhere, reentrant):
    q, ran = torch.randn(1, 32, 2, 16, requires_grad=True), []

    def attend(q):
        y = te.attention.attention(q, q, q)[0].sin()
        ran.append(te.attention.last_attention_backend().name)
        return y.sin()

    with te.attention.attention_backend("reference"):
        elsewhere(attend, q)
        y = te.checkpoint(attend, q, use_reentrant=reentrant)
    elsewhere(y.sum().backward)
    assert ran[0] != "reference" and ran[1:] == ["reference"] * 2


def test_sharing_an_autocast_with_backward_neither_frees_nor_keeps_it():
    with te.autocast():
        scope = STATE.scope
    alive = weakref.ref(scope)
    assert alive() is scope and scope.left
    del scope
    assert alive() is None


def test_threads_can_share_an_autocast_object(elsewhere):
    shared, is_enabled = te.autocast(), FP8GlobalStateManager.is_fp8_enabled
    with shared:
        elsewhere(shared.__enter__)
    assert not is_enabled() and elsewhere(is_enabled)
    shared.__exit__()  # as a generator does that moves to another thread
    assert not is_enabled() and not elsewhere(is_enabled)


def test_quantized_model_init_holds_for_its_thread(elsewhere):
    def is_quantized():
        return isinstance(te.Linear(32, 32, device="cpu").weight, te.QuantizedTensor)

    with te.quantized_model_init():
        assert is_quantized() and not elsewhere(is_quantized)


def test_the_matmul_precision_holds_for_all_threads(elsewhere):
    te.set_matmul_precision("exact")
    assert elsewhere(te.get_matmul_precision) == "exact"


@pytest.mark.parametrize("trains", [False, True])
def test_another_threads_autocast_leaves_delayed_scales_alone(device, elsewhere, trains):
    model, other, x = mlp(device), mlp(device), torch.randn(16, 48, device=device)
    twin = copy.deepcopy(model)

    def interrupt():
        with torch.set_grad_enabled(trains), te.autocast(recipe=DELAYED):
            other(x)

    def interrupted(x):
        hidden = te.checkpoint(model, x)
        elsewhere(interrupt)
        return te.checkpoint(model, hidden)

    for growth in (1, 5):
        got = train_step(model, growth * x, DELAYED, forward=interrupted)
        assert_same(got, train_step(twin, growth * x, DELAYED, forward=lambda x: twin(twin(x))))
    assert_same(model.state_dict(), twin.state_dict())


def test_backward_sees_its_callers_autocast_on_autograds_threads(device):
    seen = []

    def descend(depth):
        """On a CPU, autograd turns to a thread of its own after 60 nested passes."""
        if depth == 0:
            seen.append((threading.get_ident(), FP8GlobalStateManager.get_fp8_recipe()))
            return
        with torch.enable_grad():
            x = torch.ones((), device=device, requires_grad=True)
            x.register_hook(lambda _: descend(depth - 1))
            (2 * x).backward()

    depth = 1 if device.type == "cuda" else 65
    with te.autocast(recipe=NVFP4):
        descend(depth)
    descend(depth)
    assert threading.get_ident() not in [thread for thread, _ in seen]
    assert [recipe for _, recipe in seen] == [NVFP4, MXFP8]  # the latter is the default


class Checkpointed(torch.nn.Sequential):
    def forward(self, x):
        return te.checkpoint(super().forward, x, preserve_rng_state=False)


def test_the_threads_of_parallel_apply_see_their_callers_autocast():
    model, xs = Checkpointed(*mlp("cpu")), torch.randn(2, 16, 48)
    expected = [train_step(model, x, NVFP4)[:2] for x in xs]
    inputs = [x.clone().requires_grad_() for x in xs]
    accelerator = mock.MagicMock()  # PyTorch's function asks for one
    accelerator.current_accelerator.return_value = torch.device("meta")
    with (
        mock.patch("torch.accelerator", accelerator),
        mock.patch.multiple("torch.cuda", device=mock.MagicMock(), stream=mock.MagicMock()),
        mock.patch("torch.cuda.current_stream"),
        mock.patch("torch.amp.autocast", lambda *_, **__: contextlib.nullcontext()),
        te.autocast(recipe=NVFP4),
    ):
        ys = torch.nn.parallel.parallel_apply([model, model], inputs, devices=[0, 0])
    torch.stack(ys).sum().backward()
    assert_same([[y, x.grad] for y, x in zip(ys, inputs, strict=True)], expected)


@pytest.mark.filterwarnings("ignore:Calling .zero_grad")
def test_a_replica_leaves_the_layers_delayed_scales_alone(device):
    layer, x = te.Linear(64, 48, device=device), torch.randn(16, 64, device=device)
    train_step(layer, x, DELAYED)
    replica, before = layer._replicate_for_data_parallel(), layer.get_extra_state()
    replica.weight, replica.bias = layer.weight, layer.bias
    assert_same(train_step(replica, 9 * x, DELAYED)[:2], train_step(layer, 9 * x, CURRENT)[:2])
    assert_same(layer.get_extra_state(), before)


@pytest.mark.parametrize("recipes", [(NVFP4, NVFP4), (DELAYED, CURRENT)], ids=["nvfp4", "delayed"])
def test_data_parallel(gpu, recipes):
    model, x = Checkpointed(*mlp(gpu)), torch.randn(64, 48, device=gpu)
    halves = [train_step(model, half, recipes[1])[:2] for half in x.chunk(2)]
    both = torch.nn.DataParallel(model, [gpu, gpu])
    expected = [torch.cat(parts) for parts in zip(*halves, strict=True)]
    assert_same(train_step(both, x, recipes[0])[:2], expected)
