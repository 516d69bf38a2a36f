"""A GEMM gets its result whatever cuBLASLt refuses, and never from a kernel with a known fault."""

import pytest
import torch
from helpers import STEADY_RECIPES, each_of_five, train_step

import transformer_engine.pytorch as te
from qa import shape_sweep
from transformer_engine.common.library import HOST, NotSupportedError, core
from transformer_engine.common.spec import FP8, NVFP4
from transformer_engine.pytorch.quant import first_use, native
from transformer_engine.pytorch.quant.comparison import exact_product, relative_error
from transformer_engine.pytorch.quant.interface import Epilogue
from transformer_engine.pytorch.quant.native.fields import gemm_call

BF16, E2M1, ANY = 14, 33, -1
STAGES_128, STAGES_256, STAGES_768 = 36, 37, 38


def step(recipe):
    torch.manual_seed(0)
    layer = te.Linear(100, 37, device="cpu")
    return train_step(layer, torch.randn(150, 100), recipe, torch.randn(150, 37))


def operand(lines, k, spec):
    return native.quantize(torch.randn(lines, k), spec.with_layout("gemm"), True, False, None).row


def multiply(spec=FP8, k=64, n=64, beta=0.0):
    a, b, out = operand(8, k, spec), operand(n, k, spec), torch.ones(8, n)
    native.gemm(a, b, out, "default", Epilogue(beta=beta))
    assert relative_error(out, exact_product(a, b, "native") + beta) < 1e-5


@each_of_five
@pytest.mark.parametrize("precision", ["default", "fast"])
@pytest.mark.parametrize(("capability", "zero_count"), [(89, 0), (90, 1), (100, 0), (120, 1)])
def test_a_refused_gemm_is_decoded(emulate, monkeypatch, capability, zero_count, precision, recipe):
    expected = step(recipe)
    mock = emulate(capability)
    mock.mock_refuse_narrow(1), mock.mock_refuse_with_zero_count(zero_count)
    monkeypatch.setattr(first_use, "RUN_BY_US", (capability,))  # that check is slow on the mock
    te.set_matmul_precision(precision)
    assert max(map(relative_error, step(recipe), expected)) < 1e-5
    assert mock.mock_matmul_calls(BF16, ANY) == mock.mock_matmul_calls(ANY, ANY) == 3


def test_a_library_without_any_kernel_is_an_error_with_a_way_out(emulate):
    emulate(120).mock_refuse_all(1)
    with pytest.raises(NotSupportedError, match=r"even in high precision.*NVTE_BACKEND=reference"):
        step(STEADY_RECIPES["mxfp8"])


@pytest.mark.parametrize("capability", [90, 100, 103, 110, 120])
@pytest.mark.parametrize(
    ("version", "patched"),
    [
        *((version, False) for version in (120804, 120901, 130000, 130100, 130200, 130201)),
        *((version, True) for version in (120805, 120902, 130101, 130202, 130300)),
    ],
)
def test_algorithm_66_is_skipped_where_it_races_for_tensor_memory(
    emulate, capability, version, patched
):
    mock = emulate(capability, version)
    mock.mock_shape_algorithm_66(40, 1, STAGES_128)  # more than a short list holds
    multiply()
    assert mock.mock_algorithm_66_calls() == (patched or capability in (90, 120))
    assert mock.mock_matmul_calls(BF16, ANY) == 0


def test_a_format_that_only_a_faulty_algorithm_has_is_decoded(emulate):
    mock = emulate(100, 130100)
    mock.mock_only_66_is_narrow(1)
    multiply(NVFP4)
    assert (mock.mock_algorithm_66_calls(), mock.mock_matmul_calls(BF16, ANY)) == (0, 1)


@pytest.mark.parametrize(
    ("k", "splits", "stages", "version", "sound"),
    [
        (33 * 128 + 32, 33, STAGES_128, 130300, False),
        (33 * 128 + 32, 33, 0, 130300, False),  # stages of an unknown size
        (33 * 128 + 32, 33, STAGES_256, 130300, True),
        (33 * 128 + 32, 33, STAGES_128, 130800, True),
        (33 * 128, 33, STAGES_128, 130300, True),
        (8192, 10, STAGES_128, 130300, True),
    ],
)
def test_only_the_faulty_splits_of_k_are_skipped(emulate, k, splits, stages, version, sound):
    mock = emulate(90, version)
    mock.mock_shape_algorithm_66(1, splits, stages)
    multiply(k=k)
    assert mock.mock_algorithm_66_calls() == sound


@pytest.mark.parametrize(
    ("capability", "version", "spec", "stages", "sound"),
    [
        *((103, version, NVFP4, STAGES_768, False) for version in (130501, 130601, 130700)),
        *((103, version, NVFP4, STAGES_768, True) for version in (130500, 130602, 130800)),
        (107, 130700, NVFP4, STAGES_768, False),
        (100, 130700, NVFP4, STAGES_768, True),
        (103, 130700, NVFP4, STAGES_256, True),
        (103, 130700, FP8, STAGES_768, True),
    ],
)
def test_the_deepest_nvfp4_stages_are_skipped(emulate, capability, version, spec, stages, sound):
    mock = emulate(capability, version)
    mock.mock_shape_algorithm_66(1, 1, stages)
    multiply(spec)
    assert mock.mock_algorithm_66_calls() == sound
    assert mock.mock_matmul_calls(BF16, ANY) == 0


@pytest.mark.parametrize(
    ("version", "n", "is_native"), [(130101, 96, False), (130101, 128, True), (130400, 96, True)]
)
def test_sm103_decodes_its_faulty_nvfp4_shapes(emulate, version, n, is_native):
    mock = emulate(103, version)
    multiply(NVFP4, n=n)
    assert mock.mock_matmul_calls(E2M1, ANY) == is_native


@pytest.mark.parametrize(
    ("version", "row_stride", "sound"),
    [(130100, 2**29, False), (130100, 2**29 - 4, True), (130101, 2**29, True)],
)
def test_a_leading_dimension_of_two_gigabytes(emulate, version, row_stride, sound):
    """Only the workspace is asked for, which grows when the GEMM must be decoded."""
    emulate(90, version).mock_only_66_is_narrow(1)
    a, b = operand(8, 64, FP8), operand(64, 64, FP8)
    call = gemm_call(a, b, torch.empty(8, 64), "default", Epilogue(), HOST)
    spread_out = (*call[4][:7], row_stride, *call[4][8:])
    size = core.gemm_workspace_size((*call[:4], spread_out, *call[5:]))
    assert (size == core.gemm_workspace_size(call)) == sound


def test_accumulation_gives_c_no_scale(emulate):
    """With a scale of zero for C, algorithm 66 would hang. The mock refuses any scale for C."""
    mock = emulate(90, 130100)
    multiply(beta=1.0)
    assert mock.mock_algorithm_66_calls() == 1


@pytest.mark.parametrize(("m", "k", "n"), [(8192, 128, 128), (18471, 768, 768), (19878, 4096, 16)])
def test_weight_gradients_with_a_small_output_and_a_long_sum(gpu, m, k, n):
    assert shape_sweep.check(shape_sweep.Case("linear", m, k, n, "bfloat16", 0)) == []


@pytest.mark.parametrize("seed", range(4))
def test_a_quick_sweep_of_shapes(gpu, seed):
    for case in shape_sweep.draw_cases(20, seed):
        assert shape_sweep.check(case) == []
