"""The GPU's calling code, run on host memory against the cuBLASLt mock."""

import ctypes

import pytest
import torch
from helpers import RECIPES, STEADY_RECIPES, assert_same, each_steady_recipe, mlp, train_step

import transformer_engine.pytorch as te
from transformer_engine.common.library import HOST, NotSupportedError, core
from transformer_engine.pytorch.quant import native
from transformer_engine.pytorch.quant.comparison import relative_error
from transformer_engine.pytorch.quant.reference import layouts

BF16, E4M3, E2M1, ANY = 14, 28, 33, -1
SCALAR, VEC16, VEC32, OUTER = 0, 1, 2, 3
NATIVE = {"mxfp8": (E4M3, VEC32), "nvfp4": (E2M1, VEC16)}


def train(recipe, rows):
    """Three steps of SGD. Each starts from the same weights on every path, or casts would flip."""
    torch.manual_seed(0)
    layer, results = te.Linear(100, 37 + rows, device="cpu"), []
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    for _ in range(3):
        layer.weight.data.normal_(std=0.1)
        results += train_step(layer, torch.randn(rows, 100), recipe, torch.randn(rows, 37 + rows))
        optimizer.step()
        results.append(layer.weight.detach().clone())
    return results


@pytest.mark.parametrize("rows", [1, 27, 150])
@pytest.mark.parametrize("capability", [100, 110, 120, 121])
@pytest.mark.parametrize("name", NATIVE)
def test_training_is_native_and_matches_the_reference(emulate, monkeypatch, name, capability, rows):
    monkeypatch.setenv("NVTE_BACKEND", "reference")
    emulate(capability)
    expected = train(RECIPES[name], rows)
    monkeypatch.setenv("NVTE_BACKEND", "native")
    mock = emulate(capability)
    for got, known in zip(train(RECIPES[name], rows), expected, strict=True):
        assert relative_error(got, known.double()) < 1e-6
    # Nine products of the layer, those of the check on first use, and nothing in BF16.
    total = 9 + (12 if name == "mxfp8" else 6)
    assert mock.mock_matmul_calls(ANY, NATIVE[name][1]) == total
    assert mock.mock_matmul_calls(ANY, ANY) == total
    assert mock.mock_matmul_calls(*NATIVE[name]) >= 9


@pytest.mark.parametrize(
    ("name", "precision", "version", "kernel", "fast"),
    [
        ("mxfp8", "exact", 130100, (BF16, SCALAR), False),
        ("mxfp8", "default", 130100, (E4M3, OUTER), False),
        ("mxfp8", "fast", 130100, (E4M3, OUTER), True),
        ("mxfp8", "fast", 120804, (BF16, SCALAR), False),
        ("nvfp4", "default", 130100, (BF16, SCALAR), False),
        ("nvfp4", "fast", 130100, (E4M3, SCALAR), True),
    ],
)
def test_hoppers_kernels(emulate, name, precision, version, kernel, fast):
    mock = emulate(90, version)
    te.set_matmul_precision(precision)
    train(RECIPES[name], 27)
    assert mock.mock_matmul_calls(*kernel) == 9
    assert mock.mock_fast_accum_calls() == 9 * fast


@each_steady_recipe
def test_the_rollback_switch_keeps_the_numerics(emulate, monkeypatch, recipe):
    emulate(120)
    expected = train(recipe, 27)
    monkeypatch.setenv("NVTE_DISABLE_NATIVE_BLOCK_SCALING", "1")
    mock = emulate(120)
    assert max(map(relative_error, train(recipe, 27), expected)) < 1e-7  # FP32's rounding
    # Per-tensor FP8 has no block scales to roll back. Block FP8's first use also tries FP32.
    assert mock.mock_matmul_calls(ANY, SCALAR) == mock.mock_matmul_calls(ANY, ANY) > 0
    assert (mock.mock_matmul_calls(BF16, SCALAR) == 0) == recipe.float8_current_scaling()
    assert not core.is_mxfp8_supported(HOST) and not core.is_nvfp4_supported(HOST)


@each_steady_recipe
def test_an_old_library_is_a_hard_error(emulate, monkeypatch, recipe):
    monkeypatch.delenv("NVTE_BACKEND")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    emulate(120, version=120803)
    message = r"12\.8\.4 or later, but found 12\.8\.3.*pip install"
    for attempt in (lambda: train(recipe, 27), lambda: core.is_nvfp4_supported(HOST)):
        with pytest.raises(NotSupportedError, match=message):
            attempt()
    for supported, reason in (te.fp8.check_mxfp8_support(), te.fp8.check_nvfp4_support()):
        assert not supported and "12.8.3" in reason


@each_steady_recipe
def test_the_bias_is_added_afterwards_if_no_kernel_fuses_it(emulate, recipe):
    layer = te.Linear(64, 64, device="cpu", params_dtype=torch.bfloat16)
    layer.bias.data.normal_()
    x = torch.randn(40, 64).bfloat16()
    emulate(120)
    fused = train_step(layer, x, recipe)[0]
    emulate(120).mock_refuse_bias(1)
    assert 0 < relative_error(train_step(layer, x, recipe)[0], fused.double()) < 4e-3


def test_the_heuristic_is_asked_once_per_problem(emulate):
    mock, model, x = emulate(120), mlp("cpu"), torch.randn(40, 48)
    train_step(model, x, RECIPES["nvfp4"])
    asked = mock.mock_heuristic_calls()
    train_step(model, x, RECIPES["nvfp4"])
    assert mock.mock_heuristic_calls() == asked > 0


@pytest.mark.parametrize(
    ("capability", "answers"),
    [(89, [False] * 3), (90, [False] * 3), (100, [True] * 3), (120, [True, True, False])],
)
def test_probes(emulate, capability, answers):
    mock = emulate(capability)
    probes = (core.is_mxfp8_supported, core.is_nvfp4_supported, core.is_non_tn_fp8_gemm_supported)
    assert [probe(HOST) for probe in probes] == answers
    assert mock.mock_heuristic_calls() > 0


@each_steady_recipe
def test_first_use_catches_a_library_that_reads_other_scales(emulate, monkeypatch, recipe):
    emulate(120)
    honest = native.gemm

    def unswizzled(a, b, *rest):
        honest(a._replace(scale=misplace(a)), b, *rest)

    def misplace(operand):
        if operand.spec.scale == "fp32":
            return operand.scale.roll(1, -1) if operand.spec.block else 2 * operand.scale
        scales = layouts.unswizzle(operand.scale).clone()
        scales[: operand.lines] = scales[: operand.lines].roll(1, 0)
        return layouts.swizzle(scales).contiguous()

    monkeypatch.setattr(native, "gemm", unswizzled)
    way_out = "PRECISION=exact" if recipe.float8_current_scaling() else "BLOCK_SCALING=1"
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"disagrees.*{way_out}"):
            train(recipe, 27)


def test_first_use_leaves_the_generator_alone(emulate):
    layer, x = te.Linear(32, 32, device="cpu"), torch.randn(8, 32)
    emulate(120)
    before = torch.get_rng_state()
    train_step(layer, x, STEADY_RECIPES["nvfp4"])
    assert_same(torch.get_rng_state(), before)


def test_the_mock_is_not_part_of_the_package():
    assert not hasattr(ctypes.CDLL(core.__file__), "mock_reset")
