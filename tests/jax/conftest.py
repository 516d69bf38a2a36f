"""The tests run on JAX's default device, which is the GPU if there is one."""

import contextlib
import ctypes
from importlib.util import find_spec

import pytest
from folders import VECTORS

if find_spec("flax") is None:
    collect_ignore_glob = ["*.py"]
else:
    import jax

    from transformer_engine.common.library import core
    from transformer_engine.jax.functional.first_use import forget_checks

    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_default_matmul_precision", "highest")  # of the expected values
    # Most of the time goes to LLVM, on programs that run once. XLA's own passes stay on.
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")


@pytest.fixture(autouse=True)
def native_only(monkeypatch):
    """Forbids the fall back to the reference."""
    monkeypatch.setenv("NVTE_BACKEND", "native")


@pytest.fixture
def cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(scope="session")
def vectors():
    from safetensors.numpy import load_file

    return {path.stem: load_file(path) for path in VECTORS.glob("*.safetensors")}


@pytest.fixture
def emulate(mock_path, cpu):
    """`with emulate(120)` sends the CPU's products through the GPU's calling code."""
    mock = ctypes.CDLL(str(mock_path))
    mock.mock_matmul_calls.restype = ctypes.c_int64

    @contextlib.contextmanager
    def card(capability, version=130100):
        mock.mock_reset(capability, ctypes.c_size_t(version))
        core.testing_emulate_gpu(str(mock_path), capability)
        jax.clear_caches()
        try:
            yield mock
        finally:
            core.testing_emulate_gpu(None, 0)
            jax.clear_caches()
            forget_checks()

    return card
