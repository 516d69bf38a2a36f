"""The core's casts against the reference, on shapes, strides and values that the vectors lack."""

import itertools
import random

import pytest
import torch
from helpers import assert_same

from transformer_engine.common.library import core
from transformer_engine.common.spec import (
    FP8,
    FP8_BLOCK,
    MXFP8_E4M3,
    MXFP8_E5M2,
    NVFP4,
    CastSpec,
    copy_shapes,
)
from transformer_engine.pytorch import quant
from transformer_engine.pytorch.quant import (
    HIGH_PRECISION_DTYPES,
    Quantized,
    empty_operand,
    native,
    reference,
)
from transformer_engine.pytorch.quant.comparison import count_differences, relative_error
from transformer_engine.pytorch.quant.native.casts import decode, quantize_into
from transformer_engine.pytorch.quant.native.fields import quantized_fields
from transformer_engine.pytorch.quant.reference import gemms

OPTIONS = [
    MXFP8_E4M3,
    MXFP8_E5M2._replace(keep_nonfinite=True),
    MXFP8_E4M3._replace(square=True, floor=True),
    NVFP4,
    NVFP4._replace(square=True, keep_nonfinite=True),
    NVFP4._replace(hadamard=True, stochastic=True, keep_nonfinite=True),
    NVFP4._replace(hadamard=True, square=True),
    FP8._replace(keep_nonfinite=True),
    FP8._replace(element="e5m2", power_of_two=True, epsilon=2.0**-10),
    FP8_BLOCK._replace(element="e5m2", keep_nonfinite=True),
    FP8_BLOCK._replace(square=True, power_of_two=False),
]
SPECS = [spec._replace(layout=layout) for spec in OPTIONS for layout in ("plain", "gemm")]
SPECS += [spec._replace(layout="folded") for spec in OPTIONS if spec.block == 32 and not spec.floor]
each_spec = pytest.mark.parametrize(
    "spec",
    SPECS,
    ids=lambda s: "-".join(k if v is True else str(v) for k, v in s._asdict().items() if v),
)
EXTENTS = [0, 1, 7, 16, 31, 32, 48, 100, 128, 129, 256, 300]
VIEWS = [
    lambda big, m, k: big[:m, :k].contiguous(),
    lambda big, m, k: big[:m, :k],  # aligned rows with a gap
    lambda big, m, k: big[1 : m + 1, 3 : k + 3],  # misaligned
    lambda big, m, k: big[:k, :m].T,
    lambda big, m, k: big[:m, : 2 * k : 2],
    lambda big, m, k: big[:1, :k].expand(m, k),
]


def draw(rng, dtype):
    """Heavy-tailed values of a random magnitude, sometimes with zeros and non-finite ones."""
    reach = 3 if dtype == torch.float16 else 38
    big = torch.randn(304, 608) * torch.randn(304, 608).exp()
    big = (big * 10.0 ** rng.choice([0, 0, -reach, reach - 4])).to(dtype)
    big[:40, 20:70] *= rng.choice([1, 0])
    big[rng.randrange(30), rng.randrange(30)] = rng.choice([1, 1, -0.0, torch.nan, -torch.inf])
    return big


def poisoned(spec, shape, columnwise, device):
    copy = empty_operand(spec, *shape, columnwise, device)
    for tensor in copy.tensors():
        tensor.view(torch.uint8).fill_(0xFF)  # NaN in every format that has one
    return copy


@each_spec
def test_matches_the_reference(device, spec):
    rng = random.Random(SPECS.index(spec))
    for dtype, view in itertools.product(HIGH_PRECISION_DTYPES, VIEWS):
        big, shape = draw(rng, dtype), (rng.choice(EXTENTS), rng.choice(EXTENTS))
        x, there = view(big, *shape), view(big.to(device), *shape)
        seed = torch.tensor([rng.getrandbits(63)]) if spec.stochastic else None
        expected = reference.quantize(x, spec, True, True, seed)
        for sides in ([False, True], [False], [True], [False, True]):
            copies = [poisoned(spec, shape, side, device) for side in sides]
            targets = Quantized(*map(dict(zip(sides, copies, strict=True)).get, (False, True)))
            quantize_into(there, targets, None if seed is None else seed.to(device))
            for copy in copies:
                assert count_differences(copy, expected[copy.columnwise]) == 0, (
                    shape,
                    dtype,
                    sides,
                )
        for copy, known in zip(copies, expected, strict=True):
            assert_same(native.dequantize(copy, dtype).cpu(), reference.dequantize(known, dtype))
            assert_same(decode(copy, dtype).cpu(), gemms.decode(known).to(dtype))


@each_spec
def test_python_and_the_core_agree_on_sizes(spec):
    for rows, cols, columnwise in itertools.product(EXTENTS, EXTENTS, (False, True)):
        copy = empty_operand(spec, rows, cols, columnwise, torch.device("cpu"))
        data, scale = copy_shapes(spec, rows, cols, columnwise)
        scale_rows, scale_cols = (*scale, 1)[:2]
        scale_bytes = (scale_rows, scale_cols * copy.scale.element_size())
        assert core.copy_sizes(quantized_fields(copy, -1), columnwise) == (*data, *scale_bytes)


@each_spec
@pytest.mark.parametrize("shape", [(700, 1100), (130, 12808)], ids=["one-launch", "two-passes"])
def test_many_tiles_on_many_threads(device, spec, shape):
    x = torch.randn(shape).bfloat16()
    seed = torch.tensor([5]) if spec.stochastic else None
    expected = reference.quantize(x, spec, True, True, seed)
    for _ in range(3):
        got = native.quantize(x.to(device), spec, True, True, seed and seed.to(device))
        assert list(map(count_differences, got, expected)) == [0, 0]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (MXFP8_E4M3, 0.0267),
        (MXFP8_E4M3._replace(floor=True), 0.0293),
        (MXFP8_E5M2, 0.0529),
        (NVFP4, 0.0951),
        (NVFP4._replace(hadamard=True), 0.0951),
        (NVFP4._replace(square=True), 0.111),
        (NVFP4._replace(stochastic=True), 0.137),
    ],
)
def test_round_trip_error_is_the_formats(device, spec, expected):
    x = torch.randn(512, 512, device=device).bfloat16()
    for copy in quant.quantize(x, spec):
        error = relative_error(quant.dequantize(copy, torch.float32), x.double())
        assert error == pytest.approx(expected, rel=0.03)  # seeds differ by under 1%


def test_folding_keeps_mxfp8s_values_near_the_rows_maximum(device):
    x = torch.randn(64, 512, device=device) * torch.logspace(-7, 0, 512, device=device)
    true, folded = (
        quant.dequantize(quant.quantize(x, MXFP8_E4M3._replace(layout=layout)).row, x.dtype)
        for layout in ("plain", "folded")
    )
    near = x.abs() > x.abs().amax(1, keepdim=True) * 2**-13.8
    assert torch.equal(true[near], folded[near])
    assert not torch.equal(true, folded)


@pytest.mark.parametrize("pair", [(16, "e8m0"), (32, "e4m3"), (64, "e8m0")])
def test_a_pair_that_no_format_has_is_refused(pair):
    with pytest.raises(ValueError, match=f"no format has block length {pair[0]}"):
        quant.quantize(torch.ones(4, 4), CastSpec("e4m3", *pair))


def test_an_extent_past_the_limit_is_refused_before_allocating():
    with pytest.raises(ValueError, match="limited to 2147483392"):
        quant.quantize(torch.zeros(1, 1).expand(1, 2**31), MXFP8_E4M3)


def check_above_two_billion(x, spec):
    """The last rows of a huge tensor have the values that they have alone."""
    assert x.numel() > 2**31
    for whole, alone in zip(quant.quantize(x, spec), quant.quantize(x[-128:], spec), strict=True):
        stored = whole.data.view(torch.int64)
        if not whole.columnwise or stored.shape[0] == x.shape[0]:
            assert torch.equal(whole.data[-128:], alone.data)
        else:
            assert torch.equal(whole.data[:, -alone.data.shape[1] :], alone.data)
        if x.is_cuda:
            assert_same(quant.dequantize(whole, x.dtype)[-128:], quant.dequantize(alone, x.dtype))


@pytest.mark.parametrize("spec", [MXFP8_E4M3, MXFP8_E4M3._replace(layout="folded"), OPTIONS[-1]])
def test_above_two_billion_elements_on_a_gpu(gpu, spec):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GB")
    x = torch.randn(2**17 + 128, 2**14, dtype=torch.bfloat16, device=gpu)
    x[-128:] *= 16  # the last rows hold every maximum
    check_above_two_billion(x, spec)
    del x
    torch.cuda.empty_cache()


def test_above_two_billion_elements_on_the_host():
    # Overlapping rows keep the input small; the outputs take 4 GB.
    x = torch.randn(2**18).bfloat16().as_strided((2**17 + 128, 2**14), (1, 1))
    check_above_two_billion(x, MXFP8_E4M3._replace(layout="gemm"))
