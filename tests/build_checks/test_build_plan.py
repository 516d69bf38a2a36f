"""Which targets a build takes and with which nvcc, on machines made of small scripts."""

import os
import sys

import pytest

from build_tools import archs, toolkit
from build_tools.errors import BuildError

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the programs are shell scripts")


class Machine:
    def __init__(self, root):
        self.root = root

    def program(self, path, script):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)
        return file

    def nvcc(self, home, release="13.0"):
        codes = "sm_80 sm_89 sm_90 sm_100 sm_120" + (" sm_121" if release != "12.8" else "")
        script = f'[ "$1" = --version ] && echo "tools, release {release}, V" || echo {codes}'
        return self.program(f"{home}/bin/nvcc", script)

    def gpus(self, *capabilities, driver="580.65.06"):
        listed = " ".join(capabilities)
        script = f"case $1 in *driver*) echo {driver} ;; *) printf '%s\\n' {listed} ;; esac"
        self.program("path/bin/nvidia-smi", script)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in ("CUDACXX", "CUDA_HOME", "CUDA_PATH", "NVTE_CUDA_ARCHS", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.setattr(toolkit, "USUAL_FOLDER", str(tmp_path / "usual/bin"))
    monkeypatch.setattr(toolkit, "wheel_folders", lambda: [tmp_path / "wheels/bin"])
    return Machine(tmp_path)


def plan(**variables):
    return toolkit.plan(os.environ | variables)


@pytest.mark.parametrize(
    ("environ", "present", "expected"),
    [
        ({}, [], []),
        ({}, ["9.0", "9.0", "8.9"], ["90a", "89"]),
        ({"NVTE_CUDA_ARCHS": "90;120a,120f sm_121"}, ["8.0"], ["90a", "120a", "120f", "121a"]),
        ({"NVTE_CUDA_ARCHS": "none"}, ["9.0"], []),
        ({"NVTE_CUDA_ARCHS": "all"}, [], ["80", "89", "90a", "100a", "120a", "121a"]),
        ({"NVTE_CUDA_ARCHS": "80", "TORCH_CUDA_ARCH_LIST": "9.0"}, [], ["80"]),
        ({"TORCH_CUDA_ARCH_LIST": "7.5 8.6 12.0+PTX"}, ["9.0"], ["86", "120a", "120-ptx"]),
        ({"TORCH_CUDA_ARCH_LIST": "Turing;Hopper"}, [], ["90a"]),
    ],
)
def test_targets(machine, environ, present, expected):
    machine.gpus(*present)
    assert archs.choose(environ) == expected


@pytest.mark.parametrize(
    ("value", "message"), [("h100", "'h100'"), ("75", "no card"), ("89a", "suffix")]
)
def test_a_bad_request_is_named(value, message):
    with pytest.raises(BuildError, match=f"NVTE_CUDA_ARCHS.*{message}"):
        archs.choose({"NVTE_CUDA_ARCHS": value})


def test_without_a_gpu_no_compiler_is_used_or_fetched(machine):
    assert toolkit.requirements(os.environ) == []
    machine.nvcc("path")
    assert plan() == ([], None)


def test_the_order_of_compilers(machine):
    machine.gpus("12.0")
    for home in ("wheels", "usual", "path", "home"):
        nvcc = machine.nvcc(home)
        assert plan(CUDA_HOME=str(machine.root / "home")) == (["120a"], nvcc)
    named = machine.nvcc("named")
    assert plan(CUDA_HOME=str(machine.root / "home"), CUDACXX=str(named)).nvcc == named
    assert toolkit.requirements(os.environ) == []


@pytest.mark.parametrize("old_toolkit", [False, True])
def test_a_gpu_without_a_usable_toolkit_gets_the_wheels(machine, old_toolkit):
    machine.gpus("12.0")
    if old_toolkit:
        machine.nvcc("path", "12.0")
    assert toolkit.requirements(os.environ) == [toolkit.WHEELS]
    fetched = machine.nvcc("wheels")
    assert plan() == (["120a"], fetched)


def test_a_driver_too_old_for_the_wheels(machine, capsys):
    machine.gpus("9.0", driver="570.86.10")
    assert plan() == ([], None)
    assert "needs driver 580, not 570" in capsys.readouterr().out
    assert plan(NVTE_CUDA_ARCHS="120") == (["120a"], None)
    nvcc = machine.nvcc("path", "12.8")
    assert plan() == (["90a"], nvcc)


@pytest.mark.parametrize(
    ("release", "targets", "message"),
    [
        ("12.4", "90", "older than CUDA 12.8"),
        ("12.8", "all", "CUDA 12.8, cannot compile for 121a"),
        ("12.8", "120f", "cannot compile for 120f"),
        ("unknown", "90", "not NVIDIA's nvcc"),
    ],
)
def test_a_named_compiler_that_cannot_serve(machine, release, targets, message):
    with pytest.raises(BuildError, match=message):
        plan(CUDACXX=str(machine.nvcc("named", release)), NVTE_CUDA_ARCHS=targets)


def test_a_named_compiler_that_does_not_run(machine):
    with pytest.raises(BuildError, match="not a program"):
        plan(CUDACXX="missing", NVTE_CUDA_ARCHS="90")
    with pytest.raises(BuildError, match="does not run"):
        plan(CUDACXX=str(machine.program("broken", "exit 1")), NVTE_CUDA_ARCHS="90")


@pytest.fixture
def cmake_options():
    pytest.importorskip("pybind11")
    from build_tools.cmake_build import cmake_options

    return cmake_options


def test_wheels_that_pip_could_not_add_are_an_error(machine, cmake_options):
    machine.gpus("12.0")
    with pytest.raises(BuildError, match=r"120a needs nvcc.*--no-build-isolation"):
        cmake_options()


def test_windows_takes_msvc_or_says_where_it_is(machine, cmake_options, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(BuildError, match="x64 Native Tools"):
        cmake_options("win32")
    machine.program("path/bin/cl", "")
    assert "-DCMAKE_CXX_COMPILER=cl" in cmake_options("win32")
