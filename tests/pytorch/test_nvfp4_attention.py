"""NVFP4 attention's public steps on any device, and its kernels on SM120 or, as twins, on SM90."""

import random

import pytest
import torch
from attention_helpers import random_call
from torch.utils._pytree import tree_leaves

from transformer_engine.common.library import NotSupportedError
from transformer_engine.pytorch.attention import (
    attention,
    attention_backend,
    last_attention_backend,
    nvfp4,
)
from transformer_engine.pytorch.kernels import attention_first_use
from transformer_engine.pytorch.kernels.comparison import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*slow reference back end")
# The 16-bit output and exact weights round by up to 3e-3. Beyond that, only a weight within FP32's
# error of a tie may differ. The quantization itself moves the output by 0.1 to 0.2.
TOLERANCE = 6e-3


def lopsided(device, dtype, queries, keys, width=64, width_v=None, heads=(4, 2), seed=0):
    """Channels of uneven sizes and means, and values whose size changes along the sequence."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    sizes = (normal(width) / 2).exp()
    q = (normal(2, queries, heads[0], width) + normal(2, 1, heads[0], width)) * sizes
    k = (normal(2, keys, heads[1], width) + normal(2, 1, heads[1], width)) / sizes
    v = normal(2, keys, heads[1], width_v or width) * torch.logspace(-1, 1, keys)[:, None, None]
    return [x.to(device, dtype) for x in (q, k, v)]


@pytest.mark.parametrize(("width", "width_v"), [(64, 64), (40, 128), (130, 7)])
def test_dequantizing_gives_the_inputs_to_within_the_format(device, width, width_v):
    inputs = lopsided(device, torch.bfloat16, 70, 300, width, width_v)
    for got, given in zip(nvfp4.dequantize(nvfp4.quantize(*inputs)), inputs, strict=True):
        assert got.shape == given.shape
        assert 0.04 < relative_error(got, given.float()) < 0.11


def test_smoothing_centres_and_balances_and_keeps_the_scores():
    q, k, v = lopsided("cpu", torch.float32, 200, 200, heads=(2, 2))
    smooth_q, smooth_k, _ = nvfp4.smooth(q, k)
    assert max(smooth_q.mean(1).abs().max(), smooth_k.mean(1).abs().max()) < 1e-5
    assert (smooth_q.std(1) / smooth_k.std(1)).log().abs().max() < 0.15
    operands = nvfp4.quantize(q, k, v)
    scores = torch.einsum("bihd,bjhd->bhij", smooth_q, smooth_k)
    scores += operands.query_terms[..., None] + operands.key_terms[:, :, None]
    assert relative_error(scores, torch.einsum("bihd,bjhd->bhij", q, k)) < 1e-6


def test_the_values_are_stored_transposed_and_interleaved():
    q, k, v = (torch.zeros(1, 64, 1, 64) for _ in "qkv")
    v[0, 32 + 8 * 1 + 2 * 2 + 1, 0, 5] = -3
    codes, scales, factors = nvfp4.quantize(q, k, v).v
    depth = 32 + 8 * 2 + 2 * 1 + 1
    assert codes.nonzero().tolist() == [[0, 0, 0, 5, depth // 2]] and codes.max() == 0xF0
    assert scales.nonzero().tolist() == [[0, 0, 0, 5, depth // 16]] and scales.max() == 0x7E
    assert factors.item() == pytest.approx(3 / 6 / 448)


def test_bad_arguments_are_named():
    x = torch.ones(1, 4, 2, 64)
    with pytest.raises(ValueError, match="empty"):
        nvfp4.quantize(x, x[:, :0], x[:, :0])
    with pytest.raises(ValueError, match="head size"):
        nvfp4.smooth(x, x[..., :8])
    with pytest.raises(TypeError, match="operands"):
        nvfp4.dequantize((x, x, x))


@pytest.fixture
def kernels(gpu, monkeypatch):
    """Forces the kernels, and makes torch.empty give NaN."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    with attention_backend("sm120"):
        try:
            attention(*lopsided(gpu, torch.bfloat16, 1, 1), quantization="nvfp4_qk")
        except NotSupportedError as refusal:
            pytest.skip(str(refusal))
        torch.use_deterministic_algorithms(True, warn_only=True)
        yield
        torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["nvfp4_qk", "nvfp4_qk_pv"])
def mode(request, kernels):
    return request.param


def assert_as_the_reference(q, k, v, **options):
    first, *others = (attention(q, k, v, **options) for _ in range(3))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
    with attention_backend("reference"):
        out, lse = attention(q.float(), k.float(), v.float(), **options)
    where = f"{q.shape} {k.shape} {v.shape} {options}"
    assert (first[0] - out).double().norm() <= TOLERANCE * out.double().norm(), where
    torch.testing.assert_close(first[1], lse, atol=2e-4, rtol=1e-5, msg=lambda text: text + where)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("width", "width_v"), [(64, 64), (128, 128), (40, 8), (64, 96)])
def test_the_pre_pass_gives_the_references_bytes(kernels, gpu, dtype, width, width_v):
    for queries, keys, heads in ((1, 1, (1, 1)), (70, 257, (6, 2)), (600, 64, (11, 1))):
        inputs = lopsided("cpu", dtype, queries, keys, width, width_v, heads)
        got, expected = nvfp4.quantize(*(x.to(gpu) for x in inputs)), nvfp4.quantize(*inputs)
        for ours, theirs in zip(tree_leaves(got[:4]), tree_leaves(expected[:4]), strict=True):
            assert torch.equal(ours.cpu(), theirs)
        torch.testing.assert_close(got[4:6], expected[4:6], atol=1e-4, rtol=0, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_any_layout_mask_and_length_gives_the_references_result(mode, gpu, dtype):
    for seed in range(40):
        call = random_call(seed, gpu, dtype, (24, 64, 96, 128), (1, 9, 64, 100, 256, 333, 700))
        assert_as_the_reference(**call.tensors, **call.options, quantization=mode)


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_long_lopsided_sequences_in_more_tiles_than_multiprocessors(mode, gpu, width, causal):
    inputs = lopsided(gpu, torch.bfloat16, 2100, 2100, width, heads=(12, 3))
    assert_as_the_reference(*inputs, causal=causal, quantization=mode)


def test_any_offset_between_queries_and_keys(mode, gpu):
    draw = random.Random(0)
    for _ in range(20):
        lengths = draw.randint(1, 300), draw.randint(1, 300)
        inputs = lopsided(gpu, torch.float16, *lengths, 64, draw.choice([32, 128]))
        assert_as_the_reference(*inputs, causal=True, bottom_right=True, quantization=mode)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30])
def test_values_of_any_size(mode, gpu, size):
    q, k, v = lopsided(gpu, torch.bfloat16, 200, 200)
    assert_as_the_reference(q, k, v * size, quantization=mode)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_shows_in_its_sequence_alone(mode, gpu, value):
    for which in range(3):
        inputs = lopsided(gpu, torch.bfloat16, 300, 300)
        inputs[which][0, 101, 0, 3] = value
        out = attention(*inputs, quantization=mode)[0]
        assert not out[0, 201 if which else 101, 0].isfinite().all() and out[1].isfinite().all()


def test_a_graph_replays_the_pre_pass_too(mode, gpu):
    inputs, others = (lopsided(gpu, torch.bfloat16, 300, 300, seed=seed) for seed in (0, 1))
    expected, graph = attention(*others, quantization=mode)[0], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(*inputs, quantization=mode)[0]
    torch._foreach_copy_(inputs, others)
    graph.replay()
    assert torch.equal(out, expected)


def test_the_gradients_are_those_of_the_16_bit_kernels(mode, gpu):
    inputs = [x.requires_grad_() for x in lopsided(gpu, torch.bfloat16, 300, 300)]
    got, expected = (
        torch.autograd.grad(attention(*inputs, causal=True, quantization=each)[0].sum(), inputs)
        for each in (mode, "none")
    )
    assert all(map(torch.equal, got, expected))


def test_only_sm120_takes_the_kernels_unasked(mode, gpu):
    with attention_backend("auto"):
        attention(*lopsided(gpu, torch.bfloat16, 5, 5), quantization=mode)
    is_sm120 = torch.cuda.get_device_capability(gpu)[0] == 12
    assert last_attention_backend().name == ("sm120" if is_sm120 else "reference")


def test_the_kernels_pass_their_first_use_check(mode, gpu, monkeypatch, fresh_choices):
    monkeypatch.setattr(attention_first_use, "_RUN_BY_US", ())
    attention(*lopsided(gpu, torch.bfloat16, 77, 77), causal=True, quantization=mode)
    assert any(problem.quantization == mode for _, problem in attention_first_use._PASSED)
