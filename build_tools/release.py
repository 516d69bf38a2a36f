"""Builds the sdist and, from it, a wheel for every target. Keeps them only if the wheel is whole.

The wheel is for this Python, and for the CUDA release of the nvcc that the build finds.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

from build_tools import archs, toolkit
from build_tools.errors import BuildError, reported

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ("build", "nvidia-cuda-cuobjdump", "nvidia-cuda-nvdisasm")


def run_module(module: str, *arguments: str | Path, failure: str) -> None:
    environment = os.environ | {"NVTE_CUDA_ARCHS": "all", "NVTE_DISABLE_NATIVE_BLOCK_SCALING": "0"}
    command = [sys.executable, "-m", module, *arguments]
    if subprocess.run(command, cwd=ROOT, env=environment).returncode:
        raise BuildError(failure)


def release(out: Path) -> None:
    cuda = toolkit.release_of(toolkit.find_nvcc(os.environ))
    if cuda < archs.FAMILY_TARGETS_SINCE:
        raise BuildError("a release needs the family targets; set CUDACXX to CUDA 12.9 or later")
    with tempfile.TemporaryDirectory() as folder:
        run_module("build", "--outdir", folder, failure="the build failed")
        (wheel,) = Path(folder).glob("*.whl")
        refusal = f"the wheel was refused; {out} is unchanged"
        run_module("qa.check_wheel", wheel, f"--cuda={cuda[0]}", failure=refusal)
        out.mkdir(parents=True, exist_ok=True)
        for file in Path(folder).iterdir():
            print(shutil.move(file, out / file.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("dist"), help="default: dist")
    out = parser.parse_args().out
    missing = [name for name in TOOLS if not any(distributions(name=name))]
    if missing:
        parser.error(f"pip install {' '.join(missing)}")
    with reported():
        release(out)


if __name__ == "__main__":
    main()
