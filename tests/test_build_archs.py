import pytest

from build_tools import archs


@pytest.mark.parametrize(
    ("environ", "present", "nvcc", "expected"),
    [
        ({}, "", "nvcc", []),
        ({}, "9.0\n9.0\n8.9\n", "nvcc", ["90a", "89"]),
        ({}, "12.0\n", None, []),
        (
            {"NVTE_CUDA_ARCHS": "90;120a,120f sm_121"},
            "8.0",
            "nvcc",
            ["90a", "120a", "120f", "121a"],
        ),
        ({"NVTE_CUDA_ARCHS": "none"}, "9.0", "nvcc", []),
        ({"NVTE_CUDA_ARCHS": "80", "TORCH_CUDA_ARCH_LIST": "9.0"}, "", "nvcc", ["80"]),
        ({"TORCH_CUDA_ARCH_LIST": "7.5 8.6 12.0+PTX"}, "9.0", "nvcc", ["86", "120a", "120-ptx"]),
        ({"TORCH_CUDA_ARCH_LIST": "Turing;Hopper"}, "", "nvcc", ["90a"]),
    ],
)
def test_targets(monkeypatch, environ, present, nvcc, expected):
    monkeypatch.setattr(archs, "present_gpus", lambda: present)
    assert archs.choose(environ, nvcc) == expected


@pytest.mark.parametrize(
    ("value", "nvcc", "message"),
    [
        ("h100", "nvcc", "'h100'"),
        ("75", "nvcc", "no card"),
        ("89a", "nvcc", "suffix"),
        ("90", None, "nvcc"),
    ],
)
def test_a_bad_request_is_named(value, nvcc, message):
    with pytest.raises(archs.BuildError, match=f"NVTE_CUDA_ARCHS.*{message}"):
        archs.choose({"NVTE_CUDA_ARCHS": value}, nvcc)
