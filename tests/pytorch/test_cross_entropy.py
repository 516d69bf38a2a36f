"""linear_cross_entropy and parallel_cross_entropy, against PyTorch's formula in FP64."""

import contextlib
import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import RECIPES, assert_same, each_steady_recipe, error_band, peak_bytes
from loss_helpers import EVERYTHING, assert_near, formula, head, results
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import NVFP4BlockScaling
from transformer_engine.pytorch.loss import chunks, native, reference
from transformer_engine.pytorch.quant.comparison import relative_error

# A few roundings of each dtype: of the logits, of their gradient and of the result.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
each_way = pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])


@pytest.fixture
def small_chunks(monkeypatch):
    """256 classes or tokens in each."""
    for name, value in (("LOGITS_BY_CLASS", 0), ("LOGITS_BY_TOKEN", 0), ("MIN_CHUNK", 256)):
        monkeypatch.setattr(chunks, name, value)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("way", ["mean", "sum", "none", "frozen"])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_the_loss_and_its_gradients(device, dtype, way, options):
    inputs = head(device, dtype, frozen=way == "frozen")
    upstream = torch.randn(inputs[2].shape, device=device) * 9 if way == "none" else -37.0
    options = options | {"reduction": "mean" if way == "frozen" else way}
    got = results(te.linear_cross_entropy, *inputs, upstream=upstream, **options)
    assert_near(got, results(formula, *inputs, upstream=upstream, **options), TOLERANCE[dtype])
    assert got[0].dtype == torch.promote_types(dtype, torch.float32)
    assert_same(results(te.linear_cross_entropy, *inputs, upstream=upstream, **options), got)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("trained", [(0,), (1,), (3,), (1, 3)])
def test_frozen_inputs(device, trained):
    inputs = [t.detach().requires_grad_(at in trained) for at, t in enumerate(head(device))]
    got = results(te.linear_cross_entropy, *inputs)
    assert_near(got, results(formula, *inputs), TOLERANCE[torch.float32])


def test_a_tied_head_with_shifted_views(device):
    _, weight, target, _ = head(device)
    tokens = target.clamp(min=0)

    def model(weight, loss):
        return loss(F.embedding(tokens, weight)[:, :-1], weight, tokens[:, 1:])

    got = results(model, weight, loss=te.linear_cross_entropy)
    assert_near(got, results(model, weight, loss=formula), 2e-6)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("tokens", "chunks_kept", "recomputed"),
    [(39, 0, 9), (39, 2, 7), (160, 0, 7), (160, 3, 4), (160, 99, 0)],
)
def test_kept_logits_spare_gemms_and_change_no_bit(
    device, monkeypatch, tokens, chunks_kept, recomputed, autocast
):
    """There are nine chunks. With 160 tokens dw has room for two, or in FP32 for twice as many."""
    dtype = torch.float32 if autocast else torch.bfloat16
    inputs = head(device, dtype, (tokens,), 40, 2100)
    leaves = [inputs[0], inputs[1], inputs[3]]
    if autocast and tokens == 160:
        recomputed = max(recomputed - 2, 0)
    with torch.autocast(device.type, torch.bfloat16, autocast):
        loss = te.linear_cross_entropy(*inputs, keep_bytes=chunks_kept * tokens * 256 * 2)
        plain = te.linear_cross_entropy(*inputs)
    gemms, logits = [], chunks.Head.logits
    monkeypatch.setattr(chunks.Head, "logits", lambda *all: gemms.append(logits(*all)))
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    assert len(gemms) == recomputed
    assert_near(first, results(formula, *inputs)[1:], TOLERANCE[torch.bfloat16])
    assert_same(torch.autograd.grad(plain, leaves), first)
    assert_same(torch.autograd.grad(2 * loss, leaves), [2 * each for each in first])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("classes", [12288, 13001])
def test_the_weights_gradient_lends_its_last_rows(device, monkeypatch, classes, autocast):
    monkeypatch.setattr(chunks, "LOGITS_BY_CLASS", 768 * 75)
    monkeypatch.setattr(chunks, "MIN_CHUNK", 256)
    inputs = head(device, torch.float32 if autocast else torch.bfloat16, (75,), 24, classes)
    with torch.autocast(device.type, torch.bfloat16, autocast):
        loss = te.linear_cross_entropy(*inputs)
    leaves, widths, empty = [inputs[0], inputs[1], inputs[3]], set(), chunks.Head.empty_logits
    monkeypatch.setattr(chunks.Head, "empty_logits", lambda *all: widths.add(all[2]) or empty(*all))
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    assert max(widths) == 256
    assert_near(first, results(formula, *inputs)[1:], TOLERANCE[torch.bfloat16])
    assert_same(torch.autograd.grad(loss, leaves), first)


@each_way
def test_chunks_add_no_rounding_to_the_gradients(device, frozen, request):
    inputs = head(device, torch.bfloat16, (8192,), 16, 300, frozen=frozen)
    exact = results(formula, *inputs)
    plain = results(lambda x, w, t, b: F.cross_entropy(F.linear(x, w, b).float(), t), *inputs)
    request.getfixturevalue("small_chunks")
    got = results(te.linear_cross_entropy, *inputs)
    for own, theirs, true in zip(got[1:], plain[1:], exact[1:], strict=True):
        assert relative_error(own, true.double()) < 1.25 * relative_error(theirs, true.double())


@each_way
@pytest.mark.parametrize("as_tensor", [False, True])
def test_microbatches_add_up_to_the_batch(device, as_tensor, frozen):
    hidden, weight, target, bias = inputs = head(device, frozen=frozen)
    target[1] = -100
    count = (target != -100).sum()
    options = {"num_items_in_batch": count if as_tensor else int(count)}

    def accumulated(*_):
        parts = zip(hidden, target, strict=True)
        return sum(te.linear_cross_entropy(x, weight, t, bias, **options) for x, t in parts)

    assert_near(results(accumulated, *inputs), results(formula, *inputs), 2e-6)


@each_way
@pytest.mark.parametrize("tokens", [0, 7])
def test_without_counted_tokens_everything_is_zero(device, tokens, frozen):
    inputs = head(device, tokens=(tokens,), frozen=frozen)
    inputs[2].fill_(3)
    got = results(te.linear_cross_entropy, *inputs, ignore_index=3)
    assert_same(got, [torch.zeros_like(each) for each in got])


@pytest.mark.usefixtures("small_chunks")
@each_way
def test_classes_that_a_bias_masks_out(device, frozen):
    hidden, weight, target, bias = inputs = head(device, frozen=frozen)
    bias.data[:300] = -math.inf
    target[(target >= 0) & (target < 300)] = 400
    got = results(te.linear_cross_entropy, *inputs)
    assert_near(got, results(formula, *inputs), 2e-6)
    hidden.data[0, 0, 0] = math.nan
    assert te.linear_cross_entropy(hidden, weight, target, bias).isnan()


def test_torch_autocast_gives_fp32_parameters_fp32_gradients(device):
    inputs = head(device)
    with torch.autocast(device.type, torch.bfloat16):
        got = results(te.linear_cross_entropy, *inputs)
    assert_near(got, results(formula, *inputs), TOLERANCE[torch.bfloat16])
    assert relative_error(got[2], results(formula, *inputs)[2].double()) > 1e-4
    assert not torch.equal(got[2], got[2].bfloat16().float())


@pytest.mark.usefixtures("small_chunks")
@each_way
@each_steady_recipe
def test_the_head_is_quantized_only_if_asked(device, recipe, frozen):
    inputs = head(device, torch.bfloat16, width=72, frozen=frozen)
    plain = results(te.linear_cross_entropy, *inputs)
    with te.autocast(recipe=recipe):
        assert_same(results(te.linear_cross_entropy, *inputs), plain)
    got = results(te.linear_cross_entropy, *inputs, recipe=recipe)
    assert got[0].item() == pytest.approx(plain[0].item(), rel=3e-3)
    low, high = error_band(recipe, gradient=True)
    for own, exact in zip(got[1:3], plain[1:3], strict=True):
        assert low < relative_error(own, exact.double()) < high


def test_a_quantized_weight_counts_as_its_values(device):
    hidden, weight, target, _ = head(device, width=64, classes=128)
    packed = te.MXFP8Quantizer(te.DType.kFloat8E4M3)(weight.detach())
    got = results(te.linear_cross_entropy, hidden, packed, target)
    assert_near(got, results(formula, hidden, packed.dequantize(), target), 2e-6)


@each_way
@pytest.mark.parametrize("recipe", [None, RECIPES["mxfp8"]], ids=["plain", "mxfp8"])
def test_compiled_checkpointed_and_counted_runs_match(device, recipe, frozen):
    def loss(*inputs):
        return te.linear_cross_entropy(*inputs, **EVERYTHING, recipe=recipe, keep_bytes=2**20)

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in (33, 50):
        inputs = head(device, torch.bfloat16, (tokens,), frozen=frozen)
        expected = results(loss, *inputs, upstream=3.0)
        assert_same(results(compiled, *inputs, upstream=3.0), expected)
    again = results(lambda *all: checkpoint(loss, *all, use_reentrant=False), *inputs, upstream=3.0)
    assert_same(again, expected)
    with FlopCounterMode(display=False):
        assert_same(results(loss, *inputs, upstream=3.0), expected)


@each_way
def test_a_compiled_run_has_the_same_rotation(device, frozen):
    def loss(*inputs):
        return te.linear_cross_entropy(*inputs, **EVERYTHING, recipe=NVFP4BlockScaling.accurate())

    torch.compiler.reset()
    inputs, found = head(device, torch.bfloat16, (33,), frozen=frozen), []
    for run in (loss, torch.compile(loss, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        found.append(results(run, *inputs))
    assert_same(*found)


@each_way
def test_a_cuda_graph_replays_it(gpu, frozen):
    """A capture fails if the host waits."""
    options = EVERYTHING
    with torch.cuda.stream(torch.cuda.Stream()):
        inputs = head(gpu, torch.bfloat16, frozen=frozen)
        results(te.linear_cross_entropy, *inputs, **options)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            got = results(te.linear_cross_entropy, *inputs, **options)
        inputs[2].copy_(inputs[2].roll(7))
        graph.replay()
        assert_same(got, results(te.linear_cross_entropy, *inputs, **options))


def test_it_holds_a_small_part_of_the_logits(gpu):
    inputs = head(gpu, torch.bfloat16, (8192,), 64, 65536)
    results(te.linear_cross_entropy, *inputs)
    assert peak_bytes(lambda: results(te.linear_cross_entropy, *inputs)) < 8192 * 65536 * 2 / 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"hidden": [1.0]}, TypeError, "hidden"),
        ({"weight": torch.ones(601, 41)}, ValueError, "weight has shape"),
        ({"weight": torch.ones(0, 40)}, ValueError, "weight has no rows"),
        ({"weight": torch.ones(601, 40).half()}, TypeError, "torch.autocast"),
        ({"bias": torch.ones(600)}, ValueError, "bias"),
        ({"target": torch.ones(3, 181)}, TypeError, "target"),
        ({"target": torch.ones(3, 180).long()}, ValueError, "target"),
        ({"target": torch.full((3, 181), 601)}, RuntimeError, "target holds"),
        ({"target": torch.full((3, 181), -1)}, RuntimeError, "target holds"),
        ({"reduction": "avg"}, ValueError, "reduction"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"z_loss": math.nan}, ValueError, "z_loss"),
        ({"num_items_in_batch": 5, "reduction": "none"}, ValueError, "num_items_in_batch"),
        ({"num_items_in_batch": torch.ones(2)}, ValueError, "num_items_in_batch"),
        ({"keep_bytes": -1}, ValueError, "keep_bytes"),
        ({"tp_group": 2}, TypeError, "tp_group"),
        ({"recipe": "mxfp8"}, TypeError, "recipe"),
        ({"recipe": RECIPES["delayed"]}, NotImplementedError, "Float8CurrentScaling"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = dict(zip(("hidden", "weight", "target", "bias"), head("cpu"), strict=True))
    with pytest.raises(error, match=message):
        te.linear_cross_entropy(**arguments | change)


def test_a_second_derivative_is_refused():
    inputs = head("cpu")
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(te.linear_cross_entropy(*inputs), inputs[0], create_graph=True)


@pytest.mark.parametrize("way", ["plain", "overwritten", "compiled", "transposed"])
@pytest.mark.parametrize("reduce_loss", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_parallel_cross_entropy(device, dtype, reduce_loss, way):
    target = head(device, tokens=(37,))[2]
    leaf = (4 * torch.randn(37, 601, device=device)).to(dtype).requires_grad_()
    upstream = 3.0 if reduce_loss else torch.randn(37, device=device)
    options = {"reduction": "mean" if reduce_loss else "none", "label_smoothing": 0.2}
    expected = results(
        lambda x: F.cross_entropy(x.double(), target, **options), leaf, upstream=upstream
    )

    def function(logits):
        flags = {"overwrite_input": way == "overwritten", "return_argmax": True}
        return te.parallel_cross_entropy(logits, target, 0.2, reduce_loss, **flags)

    if way == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    logits = leaf.T.contiguous().T if way == "transposed" else leaf.clone()
    loss, argmax = function(logits)
    (gradient,) = torch.autograd.grad((loss * upstream).sum(), leaf, retain_graph=True)
    assert_near([loss.detach(), gradient], expected, TOLERANCE[dtype])
    assert_same(argmax, leaf.argmax(-1))
    assert_same(logits, gradient if way == "overwritten" else leaf)
    refused = pytest.raises(RuntimeError, match="modified by an inplace operation")
    if way != "compiled":
        with refused if way == "overwritten" else contextlib.nullcontext():
            loss.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_kernels_on_ragged_sizes(device, dtype):
    draw = random.Random(0)
    for _ in range(25):
        tokens, first = draw.randint(1, 19), draw.choice([0, 1000])
        width = draw.choice([1, 7, 1023, 1024, 4096, 4097, draw.randint(1, 10000)])
        start, pitch = draw.choice([(0, width), (0, width + -width % 8), (1, width + 3)])
        logits = (5 * torch.randn(tokens, pitch, device=device)).to(dtype)[:, start : start + width]
        columns = torch.randint(first - 2, first + width + 2, (tokens,), device=device)
        columns[0] += 2**32  # not a target, though its low bits may be
        block = columns, first, draw.choice([1.0, -0.3]), draw.choice([0.0, 8.0])

        exact = reference.statistics(logits.double(), *block)[..., 0]
        factors = torch.cat([exact[:1], torch.randn(3, tokens, device=device)]).float()
        factors[1:, -1] = 0
        expected = torch.empty_like(logits, dtype=torch.float64)
        reference.gradient(logits.double(), *block, factors.double(), expected)
        runs = []
        for _ in range(3):
            padded = torch.full((tokens, pitch), math.nan, dtype=dtype, device=device)
            native.gradient(logits, *block, factors, padded[:, :width])
            runs.append((native.statistics(logits, *block), padded))
        assert_same(runs[1:], runs[:2])

        parts, padded = runs[0]
        assert padded[:, width:].isnan().all()
        close = functools.partial(torch.testing.assert_close, check_dtype=False)
        close(padded[:, :width], expected, rtol=torch.finfo(dtype).eps, atol=2e-5)
        close([parts[0].logsumexp(1), parts[1].sum(1)], list(exact[:2]), rtol=1e-6, atol=1e-6)
        close(parts[2].sum(1), exact[2], rtol=0, atol=1e-5 * width)
