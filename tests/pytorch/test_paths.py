"""The choice of a path and of a back end."""

import pytest
import torch
from helpers import STEADY_RECIPES, train_step

import transformer_engine.pytorch as te
from transformer_engine.common.library import DeviceFacts, NotSupportedError, choose_path
from transformer_engine.pytorch.quant import native
from transformer_engine.pytorch.quant.comparison import relative_error

D, N, F, R = "decoded", "native", "folded", "rounded"


@pytest.mark.parametrize(
    ("facts", "mxfp8", "nvfp4"),  # paths at exact, default and fast precision
    [
        (DeviceFacts(0, 0, 0), (D, D, D), (D, D, D)),
        (DeviceFacts(80, 12080, 120804), (D, D, D), (D, D, D)),
        (DeviceFacts(89, 13000, 130100), (D, D, D), (D, D, D)),
        (DeviceFacts(90, 12080, 120804), (D, D, D), (D, D, R)),
        (DeviceFacts(90, 12090, 120900), (D, F, F), (D, D, R)),
        (DeviceFacts(90, 13000, 130100, native_disabled=True), (D, F, F), (D, D, R)),
        (DeviceFacts(100, 12080, 120804), (D, N, N), (D, N, N)),
        (DeviceFacts(103, 13000, 130100), (D, N, N), (D, N, N)),
        (DeviceFacts(120, 12080, 120804), (D, N, N), (D, N, N)),
        (DeviceFacts(121, 13000, 130100), (D, N, N), (D, N, N)),
        (DeviceFacts(120, 13000, 130100, native_disabled=True), (D, D, D), (D, D, D)),
    ],
)
def test_the_table_of_paths(facts, mxfp8, nvfp4):
    for format, expected in (("mxfp8", mxfp8), ("nvfp4", nvfp4)):
        choices = [
            choose_path(facts, format, precision) for precision in ("exact", "default", "fast")
        ]
        assert tuple(path for path, _ in choices) == expected
        assert all(reason for _, reason in choices)


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        (DeviceFacts(120, 12080, 120803), "found 12.8.3"),
        (DeviceFacts(100, 12080, 120604), "found 12.6.4"),
        (DeviceFacts(121, 13000, 0), "found none"),
        (DeviceFacts(120, 13000, 130100, has_kernels=False), "NVTE_CUDA_ARCHS=120"),
        (DeviceFacts(90, 13000, 0), "NVTE_CUBLASLT_LIBRARY"),
        (DeviceFacts(75, 13000, 130100), "older than SM80"),
    ],
)
def test_cards_without_a_path(facts, message):
    with pytest.raises(NotSupportedError, match=message):
        choose_path(facts, "mxfp8", "default")


def test_the_reference_steps_in_with_one_warning(device, fresh_choices, monkeypatch):
    layer, x = te.Linear(64, 32, device=device), torch.randn(16, 64, device=device)
    expected = train_step(layer, x, STEADY_RECIPES["nvfp4"])
    monkeypatch.setattr(native, "why_not", lambda device: "it is a test")
    monkeypatch.setattr(native, "quantize", None)
    fresh_choices()
    with pytest.raises(NotSupportedError, match=r"NVTE_BACKEND=native.*it is a test"):
        train_step(layer, x, STEADY_RECIPES["nvfp4"])
    monkeypatch.delenv("NVTE_BACKEND")
    with pytest.warns(RuntimeWarning, match="slow reference back end: it is a test") as caught:
        results = train_step(layer, x, STEADY_RECIPES["nvfp4"])
    assert len(caught) == 1
    assert max(map(relative_error, results, expected)) < 1e-6


def test_debug_logs_the_choice(fresh_choices, monkeypatch, caplog):
    monkeypatch.setenv("NVTE_DEBUG", "1")
    train_step(te.Linear(8, 8, device="cpu"), torch.ones(2, 8), STEADY_RECIPES["mxfp8"])
    assert "cpu: mxfp8 at default precision runs decoded (native)" in caplog.text
