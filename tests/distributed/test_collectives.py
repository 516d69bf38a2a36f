"""Shards that are cast apart and gathered have the bytes of one cast."""

import itertools

import pytest
import torch
import torch.distributed as dist

from transformer_engine.common.activations import FUNCTIONS, Activation
from transformer_engine.common.spec import FP8, FP8_BLOCK, MXFP8_E4M3, MXFP8_E5M2, NVFP4
from transformer_engine.pytorch import quant
from transformer_engine.pytorch.parallel import collectives, shards
from transformer_engine.pytorch.quant import Delayed, Fusion, casts, reference

from .ranks import device

SPECS = {
    "mxfp8": [MXFP8_E4M3, MXFP8_E5M2._replace(square=True)],
    "nvfp4": [NVFP4, NVFP4._replace(hadamard=True), NVFP4._replace(square=True)],
    "fp8": [FP8, FP8._replace(element="e5m2", power_of_two=True)],
    "fp8_block": [FP8_BLOCK, FP8_BLOCK._replace(square=True)],
}


def layouts_of(format):
    for spec, layout in itertools.product(SPECS[format], ("plain", "gemm")):
        yield spec._replace(layout=layout, keep_nonfinite=True)


def matrix(rows, cols):
    """Its magnitudes grow downwards, so no two shards have the same maxima."""
    values = torch.randn(rows, cols) * torch.logspace(-2, 2, rows)[:, None]
    return values.to(device(), torch.bfloat16)


def row_counts(multiple):
    """Even, uneven with a ragged end, and with ranks that have nothing."""
    size = dist.get_world_size()
    yield [multiple] * size
    yield [multiple * (rank % 2 + 1) for rank in range(size - 1)] + [5]
    yield [0] * (size - 1) + [multiple + 3]
    yield [multiple + 3] + [0] * (size - 1)


def assert_same_bytes(got, expected, label=None):
    assert [copy and copy[3:] for copy in got] == [copy and copy[3:] for copy in expected], label
    for ours, theirs in zip(got.tensors(), expected.tensors(), strict=True):
        assert ours.is_contiguous(), label
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)), label


def gathered(x, spec, counts, row=True, col=True, fusion=quant.NO_FUSION):
    own = x.split(counts)[dist.get_rank()]
    copies = collectives.quantize_shard(own, spec, row, col, [None], fusion=fusion)
    return collectives.gather(copies, None, counts).wait()


def check_bytes(format):
    for spec in layouts_of(format):
        for counts, cols in zip(
            row_counts(shards.row_multiple(spec, True)), (128, 71, 160, 33), strict=True
        ):
            x = matrix(sum(counts), cols)
            assert_same_bytes(gathered(x, spec, counts), quant.quantize(x, spec), (spec, counts))
        for row in (True, False):
            counts = next(row_counts(3 * shards.row_multiple(spec, not row)))
            x = matrix(sum(counts), 40)
            expected = quant.quantize(x, spec, row, not row)
            assert_same_bytes(gathered(x, spec, counts, row, not row), expected, (spec, row))


@pytest.mark.parametrize("format", SPECS)
def test_gathered_bytes_are_those_of_the_unsharded_cast(ranks, format):
    ranks.run(check_bytes, format)


def check_folded():
    spec, counts = MXFP8_E4M3.with_layout("folded"), [64] * dist.get_world_size()
    x = matrix(sum(counts), 72)
    x[0] = 6e4
    assert_same_bytes(gathered(x, spec, counts, col=False), quant.quantize(x, spec, col=False))
    assert_same_bytes(gathered(x, spec, counts), quant.quantize(x, spec.with_layout("gemm")))


def test_only_whole_lines_are_folded(ranks):
    ranks.run(check_folded)


def check_reference():
    counts = [32] * (dist.get_world_size() - 1) + [7]
    x = matrix(sum(counts), 40)
    for spec in (NVFP4._replace(hadamard=True), FP8):
        expected = quant.quantize(x, spec)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(casts, "backend_for", lambda device: reference)
            assert_same_bytes(gathered(x, spec, counts), expected, spec)


def test_the_reference_shares_the_same_maxima(ranks):
    ranks.run(check_reference)


def check_fusions():
    counts = [32] * dist.get_world_size()
    x, rank = matrix(sum(counts), 64), dist.get_rank()
    for spec in (NVFP4, FP8, MXFP8_E4M3):
        sums, own_sums = x.new_empty(2, 32, dtype=torch.float32).unbind()
        fusion = Fusion(activation=Activation(FUNCTIONS[0], True, 1.0, 0.0, 0.0))
        got = gathered(x, spec, counts, fusion=fusion._replace(sums=sums))
        assert_same_bytes(got, quant.quantize(x, spec, fusion=fusion), spec)
        quant.quantize(x.split(counts)[rank], spec, fusion=fusion._replace(sums=own_sums))
        assert torch.equal(sums, own_sums)

    scale, amax = torch.tensor([[3.0], [0.0]], device=device())
    fusion = Fusion(delayed=Delayed(scale, amax, 0))
    got = gathered(x, FP8, counts, fusion=fusion)
    assert amax == x.split(counts)[rank].abs().max()
    assert_same_bytes(got, quant.quantize(x, FP8, fusion=fusion))


def test_fused_and_delayed_casts(ranks):
    ranks.run(check_fusions)


def check_columns():
    x = matrix(64 * dist.get_world_size(), 32).T.contiguous()
    for spec in (NVFP4, FP8, MXFP8_E4M3):
        own = x.split(64, dim=1)[dist.get_rank()]
        got = collectives.quantize_shard(own, spec, True, True, [None])
        for part, whole in zip(got, quant.quantize(x, spec), strict=True):
            expected = quant.dequantize(whole, x.dtype).split(64, dim=1)[dist.get_rank()]
            assert torch.equal(quant.dequantize(part, x.dtype), expected)


def test_a_matrix_may_be_cut_into_columns(ranks):
    ranks.run(check_columns)


def check_nan():
    counts = [16] * dist.get_world_size()
    x = matrix(sum(counts), 32)
    x[0, 0] = torch.nan
    own = x.split(counts)[dist.get_rank()]
    copies = collectives.quantize_shard(
        own, NVFP4._replace(keep_nonfinite=True), True, True, [None]
    )
    assert copies.row.amax.isnan() and copies.col.amax.isnan()


def test_one_ranks_nan_reaches_every_amax(ranks):
    ranks.run(check_nan)


def round_stochastically():
    return quant.quantize(matrix(32, 64), NVFP4._replace(stochastic=True)).row.data.cpu()


def test_ranks_with_one_seed_round_independently(ranks):
    first, again = ranks.run(round_stochastically), ranks.run(round_stochastically)
    assert all(torch.equal(a, b) for a, b in zip(first, again, strict=True))
    assert all((a != b).float().mean() > 0.3 for a, b in itertools.combinations(first, 2))


def test_shards_that_cut_a_block_are_named():
    assert "multiple of 32 rows" in collectives.why_not(MXFP8_E4M3, [48, 48])
    assert "square" in collectives.why_not(NVFP4._replace(square=True), [8, 8], col=False)
    assert collectives.why_not(MXFP8_E4M3, [48, 48], col=False) is None
    assert collectives.why_not(MXFP8_E4M3, [64, 5, 0]) is None


@pytest.mark.parametrize("format", SPECS)
def test_a_transposed_row_copy_is_the_column_copy(format):
    specs = [spec for spec in layouts_of(format) if shards.is_transposable(spec)]
    assert specs
    for spec, shape in itertools.product(specs, [(256, 128), (133, 71), (7, 300)]):
        both = quant.quantize(torch.randn(shape) * torch.logspace(-2, 2, shape[1]), spec)
        assert_same_bytes(both._replace(col=shards.transpose(both.row)), both, (spec, shape))
