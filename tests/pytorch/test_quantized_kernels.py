"""The kernels of quantized attention: FP8 on SM90, and NVFP4 on SM120 or, as twins, on SM90."""

import math
import random

import pytest
import torch
from attention_helpers import lopsided, random_call
from attention_support import forced, poison_new_memory, skip_on_other_gpus
from torch.utils._pytree import tree_leaves

from transformer_engine.pytorch.attention import (
    attention,
    attention_backend,
    last_attention_backend,
    nvfp4,
)
from transformer_engine.pytorch.attention.backends import first_use

pytestmark = pytest.mark.filterwarnings("ignore:.*slow reference back end")
KERNELS = {"fp8": "sm90", "nvfp4_qk": "sm120", "nvfp4_qk_pv": "sm120"}
# The 16-bit output and exact weights round by up to 3e-3. Beyond that, only a weight within FP32's
# error of a tie may differ. The quantization itself moves the output by 0.1 to 0.2.
NVFP4_TOLERANCE = 6e-3
# Hopper's FP8 scores have about 14 bits, so more weights fall on the other side of a tie, and each
# of those moves by a code. The quantization itself moves the output by 0.05.
FP8_TOLERANCE, ONE_CODE = 1.5e-2, math.log(1 + 1 / 8)


@pytest.fixture(params=KERNELS)
def mode(request, gpu, monkeypatch):
    """Forces the mode's kernels, and makes torch.empty give NaN."""
    poison_new_memory(monkeypatch)
    with forced(KERNELS[request.param]):
        skip_on_other_gpus(gpu, quantization=request.param)
        torch.use_deterministic_algorithms(True, warn_only=True)
        yield request.param
        torch.use_deterministic_algorithms(False)


def assert_as_the_reference(q, k, v, **options):
    first, *others = (attention(q, k, v, **options) for _ in range(3))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
    with attention_backend("reference"):
        out, lse = attention(q.float(), k.float(), v.float(), **options)
    where = f"{q.shape} {k.shape} {v.shape} {options}"
    is_fp8 = options["quantization"] == "fp8"
    limit, worst = (FP8_TOLERANCE, ONE_CODE) if is_fp8 else (NVFP4_TOLERANCE, 2e-4)
    assert (first[0] - out).double().norm() <= limit * out.double().norm(), where
    torch.testing.assert_close(first[1], lse, atol=worst, rtol=1e-5, msg=lambda text: text + where)
    assert (first[1] - lse).nan_to_num().abs().sum() <= limit * lse.numel(), where


@pytest.mark.parametrize("mode", ["nvfp4_qk"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("width", "width_v"), [(64, 64), (128, 128), (40, 8), (64, 96)])
def test_the_pre_pass_gives_the_references_bytes(mode, gpu, dtype, width, width_v):
    for queries, keys, heads in ((1, 1, (1, 1)), (70, 257, (6, 2)), (600, 64, (11, 1))):
        inputs = lopsided("cpu", dtype, queries, keys, width, width_v, heads)
        got, expected = nvfp4.quantize(*(x.to(gpu) for x in inputs)), nvfp4.quantize(*inputs)
        for ours, theirs in zip(tree_leaves(got[:4]), tree_leaves(expected[:4]), strict=True):
            assert torch.equal(ours.cpu(), theirs)
        torch.testing.assert_close(got[4:6], expected[4:6], atol=1e-4, rtol=0, check_device=False)

        for x in inputs[:2]:
            x[1, 0] *= 100  # outliers, which the means leave out
        got, expected = nvfp4.quantize(*(x.to(gpu) for x in inputs)), nvfp4.quantize(*inputs)
        torch.testing.assert_close(got[3], expected[3], atol=0, rtol=0, check_device=False)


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


def test_a_massive_token_is_left_out_of_the_means(mode, gpu):
    inputs = lopsided(gpu, torch.bfloat16, 300, 300)
    exact = attention(*inputs, causal=True, quantization="none")[0][:, :128].float()
    before = attention(*inputs, causal=True, quantization=mode)[0][:, :128]
    for x in inputs[:2]:
        x[:, 280] *= 1000
    after = attention(*inputs, causal=True, quantization=mode)[0][:, :128]
    assert (after - exact).norm() < 1.2 * (before - exact).norm()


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


def test_only_their_own_card_takes_the_kernels_unasked(mode, gpu):
    with attention_backend("auto"):
        attention(*lopsided(gpu, torch.bfloat16, 5, 5), quantization=mode)
    is_their_card = first_use.arch_of(gpu)[:4] == KERNELS[mode][:4]
    assert last_attention_backend().name == (KERNELS[mode] if is_their_card else "reference")


@pytest.mark.parametrize("keys", [1024, 1025, 2048, 40000])
def test_a_long_sum_of_equal_weights_keeps_growing(mode, gpu, keys):
    q, k, _ = lopsided(gpu, torch.bfloat16, 3, keys, 128, heads=(1, 1))
    out, lse = attention(q * 0, k, torch.ones_like(k), quantization=mode)
    torch.testing.assert_close(out, torch.ones_like(out), atol=2e-2, rtol=0)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(keys)), atol=2e-2, rtol=0)


def test_the_kernels_pass_their_first_use_check(mode, gpu, monkeypatch, fresh_choices):
    monkeypatch.setattr(first_use, "_RUN_BY_US", ())
    attention(*lopsided(gpu, torch.bfloat16, 77, 77), causal=True, quantization=mode)
    assert any(problem.quantization == mode for _, problem in first_use._PASSED)
