import shutil
import subprocess
import sys
import tarfile

import pytest
from folders import ROOT


def test_the_sdist_holds_every_source_and_no_binary(tmp_path, monkeypatch):
    pytest.importorskip("pybind11")
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    names = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    sources = {name for name in names if not name.startswith(".") and (ROOT / name).exists()}
    for name in sources:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "transformer_engine/common/libtransformer_engine.so").touch()

    monkeypatch.setenv("NVTE_CUDA_ARCHS", "none")
    program = "import setuptools.build_meta as backend; backend.build_sdist('dist')"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    with tarfile.open(*tmp_path.glob("dist/*")) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    assert sources - packed == set()
    assert not [name for name in packed if name.endswith(".so")]
