"""Which targets a build takes and with which nvcc, on machines made of small scripts."""

import os
import shutil
import subprocess
import sys

import pytest
from folders import ROOT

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
        later = {"12.9": "sm_101 sm_103 sm_121", "13.0": "sm_103 sm_110 sm_121"}.get(release, "")
        codes = f"sm_80 sm_89 sm_90 sm_100 sm_120 {later}"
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
        ({}, ["10.3", "11.0", "12.1"], ["103f", "110f", "121f"]),
        ({}, ["7.5", "[N/A]"], []),
        ({"NVTE_CUDA_ARCHS": "90;120a,120f sm_121"}, ["8.0"], ["90a", "120a", "120f", "121f"]),
        ({"NVTE_CUDA_ARCHS": "none"}, ["9.0"], []),
        ({"NVTE_CUDA_ARCHS": "80", "TORCH_CUDA_ARCH_LIST": "9.0"}, [], ["80"]),
        ({"TORCH_CUDA_ARCH_LIST": "7.5 8.6 12.0+PTX"}, [], ["86", "120f", "120-ptx"]),
        ({"TORCH_CUDA_ARCH_LIST": "Turing;Hopper"}, [], ["90a"]),
    ],
)
def test_targets(machine, environ, present, expected):
    machine.gpus(*present)
    assert plan(**environ).targets == expected


@pytest.mark.parametrize(
    ("listed", "present", "expected", "added"),
    [
        ("8.0 8.6", "9.0", "80 86 90a", "90a"),
        ("8.0+PTX", "12.0", "80 80-ptx 120f", "120f"),
        ("7.5", "9.0", "90a", "90a"),
        ("10.0a", "10.3", "100a 103f", "103f"),
        ("12.1", "12.0", "121f 120f", "120f"),
        ("10.0 12.0", "11.0", "100f 120f 110f", "110f"),
        ("10.0", "10.1", "100f 101f", "101f"),
        ("10.1", "10.3", "101f 103f", "103f"),
        ("9.0", "9.0", "90a", None),
        ("10.0", "10.3", "100f", None),
        ("12.0", "12.1", "120f", None),
    ],
)
def test_the_gpu_present_is_built_whatever_pytorchs_list_says(
    machine, capsys, listed, present, expected, added
):
    machine.gpus(present)
    assert plan(TORCH_CUDA_ARCH_LIST=listed).targets == expected.split()
    printed = capsys.readouterr().out
    if added is None:
        assert printed == ""
    else:
        assert f"this machine's SM{present.replace('.', '')}, so {added} is built too" in printed


def test_a_compiler_too_old_for_the_gpu_present_is_an_error(machine):
    machine.gpus("12.1")
    machine.nvcc("path", "12.8")
    with pytest.raises(BuildError, match=r"CUDA 12\.8, cannot compile for 121a"):
        plan(TORCH_CUDA_ARCH_LIST="12.0")


@pytest.mark.parametrize(
    ("release", "blackwell", "message"),
    [
        ("12.8", ["100a", "120a"], "leaves out B300, DGX Spark and Thor"),
        ("12.9", ["100f", "120f"], "leaves out Thor"),
        ("13.0", ["100f", "110f", "120f"], ""),
    ],
)
def test_all_is_what_the_compiler_knows(machine, capsys, release, blackwell, message):
    machine.nvcc("path", release)
    assert plan(NVTE_CUDA_ARCHS="all").targets == ["80", "89", "90a", *blackwell]
    printed = capsys.readouterr().out
    assert message in printed and bool(printed) == bool(message)


@pytest.mark.parametrize("cuda", [(12, 8), (12, 9), (13, 0)])
@pytest.mark.parametrize("entries", ["all", "86;all;120", "90;90a;103;120a;121f;120-ptx"])
def test_cmake_completes_targets_as_pip_does(tmp_path, cuda, entries):
    if shutil.which("cmake") is None:
        pytest.skip("needs CMake")
    script = tmp_path / "complete.cmake"
    script.write_text(f'include("{ROOT}/build_tools/cmake/archs.cmake")\nnvte_complete_archs()')
    version = f"-DCMAKE_CUDA_COMPILER_VERSION={cuda[0]}.{cuda[1]}.88"
    command = ["cmake", version, f"-DNVTE_CUDA_ARCHS={entries}", "-P", script]
    expected = ";".join(archs.complete(entries.split(";"), cuda))
    assert subprocess.check_output(command, text=True) == f"-- CUDA targets: {expected}\n"


@pytest.mark.parametrize(
    ("value", "message"),
    [("h100", "'h100'"), ("75", "no GPU"), ("89a", "suffix a"), ("90f", "suffix f")],
)
def test_a_bad_request_is_named(value, message):
    with pytest.raises(BuildError, match=f"NVTE_CUDA_ARCHS.*{message}"):
        archs.read_request({"NVTE_CUDA_ARCHS": value})


def test_without_a_gpu_no_compiler_is_used_or_fetched(machine):
    assert toolkit.requirements(os.environ) == []
    machine.nvcc("path")
    assert plan() == ([], None)


def test_the_order_of_compilers(machine):
    machine.gpus("12.0")
    for home in ("wheels", "usual", "path", "home"):
        nvcc = machine.nvcc(home)
        assert plan(CUDA_HOME=str(machine.root / "home")) == (["120f"], nvcc)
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
    assert plan() == (["120f"], fetched)


def test_a_driver_too_old_for_the_wheels(machine, capsys):
    machine.gpus("9.0", driver="570.86.10")
    assert plan() == ([], None)
    assert "needs driver 580, not 570" in capsys.readouterr().out
    assert plan(NVTE_CUDA_ARCHS="120") == (["120f"], None)
    nvcc = machine.nvcc("path", "12.8")
    assert plan() == (["90a"], nvcc)


@pytest.mark.parametrize(
    ("release", "targets", "message"),
    [
        ("12.4", "90", "older than CUDA 12.8"),
        ("12.9", "110", "CUDA 12.9, cannot compile for 110f"),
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
    with pytest.raises(BuildError, match=r"120f needs nvcc.*--no-build-isolation"):
        cmake_options()


def test_windows_takes_msvc_or_says_where_it_is(machine, cmake_options, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(BuildError, match="x64 Native Tools"):
        cmake_options("win32")
    machine.program("path/bin/cl", "")
    assert "-DCMAKE_CXX_COMPILER=cl" in cmake_options("win32")
