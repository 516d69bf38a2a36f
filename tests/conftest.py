import os
import shutil
import subprocess

import pytest
from folders import ROOT

# JAX would take most of a card that other workers and PyTorch share.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="session")
def mock_path(tmp_path_factory):
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        pytest.skip("needs a C++ compiler for the cuBLASLt mock")
    library = tmp_path_factory.mktemp("mock") / "libcublaslt_mock.so"
    sources = sorted((ROOT / "tests/cpp/cublaslt_mock").glob("*.cpp"))
    subprocess.run(
        [compiler, "-std=c++17", "-O1", "-shared", "-fPIC", *sources, "-o", library], check=True
    )
    return library
