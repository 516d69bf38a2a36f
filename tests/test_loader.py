"""How the core finds cuBLASLt, and what a GPU gets from a core without kernels for it."""

import os
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest
from folders import ROOT

from transformer_engine.common import cublaslt, library

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="lays out Linux's wheels")
CU12, CU13 = "nvidia/cublas/lib/libcublasLt.so.12", "nvidia/cu13/lib/libcublasLt.so.13"


def install_wheels(site, *files, content=None):
    """As a regular package, `nvidia` hides the wheels that are really installed."""
    for file in files:
        (site / file).parent.mkdir(parents=True)
        shutil.copy(content or os.devnull, site / file)
    (site / "nvidia/__init__.py").touch()


def loaded_copies(site, before="", **variables):
    """The files that a new process has loaded once the core has found a cuBLASLt."""
    program = (
        f"import ctypes; {before}\n"
        "from transformer_engine.common import library\n"
        "assert library.cublaslt_version() > 0\n"
        "print(open('/proc/self/maps').read())"
    )
    environment = os.environ | {"PYTHONPATH": str(site), "NVTE_CUBLASLT_LIBRARY": ""} | variables
    command = [sys.executable, "-c", program]
    maps = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    return {word for word in maps.split() if "libcublaslt" in word.lower()}


@linux_only
@pytest.mark.parametrize(("driver", "expected"), [(0, CU13), (13000, CU13), (12080, CU12)])
def test_the_newest_wheel_that_the_driver_runs(tmp_path, monkeypatch, driver, expected):
    install_wheels(tmp_path, CU12, CU13)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    assert cublaslt.find_in_wheels(driver) == tmp_path / expected
    assert cublaslt.find_in_wheels(11080) is None


@pytest.fixture(scope="module")
def mock_12(mock_path, tmp_path_factory):
    """The mock under the library's own name, by which a loaded copy is known."""
    file = tmp_path_factory.mktemp("framework") / "libcublasLt.so.12"
    flags = ["-shared", f"-Wl,-soname,{file.name},--no-as-needed", mock_path, "-o", file]
    subprocess.run([os.environ.get("CXX", "c++"), *flags], check=True)
    return file


@linux_only
def test_a_wheel_comes_after_the_named_and_the_loaded_copy(tmp_path, mock_path, mock_12):
    install_wheels(tmp_path, CU12, content=mock_12)
    wheel = str(tmp_path / CU12)
    assert wheel in loaded_copies(tmp_path)
    assert wheel not in loaded_copies(tmp_path, NVTE_CUBLASLT_LIBRARY=str(mock_path))
    assert wheel not in loaded_copies(tmp_path, before=f"ctypes.CDLL({str(mock_12)!r})")


@linux_only
def test_a_broken_wheel_is_named(tmp_path, capfd):
    install_wheels(tmp_path, CU12)
    with pytest.raises(subprocess.CalledProcessError):
        loaded_copies(tmp_path)
    assert f"{tmp_path / CU12} did not load" in capfd.readouterr().err


@pytest.fixture
def warns_with_the_command(monkeypatch):
    monkeypatch.setattr(library.core, "built_archs", lambda: "")
    monkeypatch.delenv("NVTE_BACKEND", raising=False)
    return pytest.warns(RuntimeWarning, match=r"host-only; run `pip install \.`")


def test_a_host_only_core_warns_pytorch_users_with_a_gpu(warns_with_the_command):
    torch = pytest.importorskip("torch")
    from transformer_engine.pytorch.quant.routes import backend_for

    with warns_with_the_command:
        assert backend_for.__wrapped__(torch.device("cuda", 0)).NAME == "reference"


def test_a_host_only_core_warns_jax_users_with_a_gpu(warns_with_the_command, monkeypatch):
    pytest.importorskip("flax")
    from transformer_engine.jax.kernels import routes

    monkeypatch.setattr(routes.jax, "local_devices", lambda backend: [Mock(local_hardware_id=0)])
    with warns_with_the_command:
        assert routes.core_index("cuda", "auto") is None
