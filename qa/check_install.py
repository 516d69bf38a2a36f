"""Installs into clean environments outside the clone, and runs the main job and selftest in each.

The builds follow the usual variables, such as NVTE_CUDA_ARCHS, and must hold the targets that those
ask for. The git URL installs the clone's HEAD. Needs `pip install build`.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from build_tools import toolkit

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ("wheel", "sdist", "git")
# XLA's handlers load without JAX, which the oldest Python lacks.
_DESCRIBE = """
import ctypes, json, pathlib
from transformer_engine.common.library import core
(handlers,) = pathlib.Path(core.__file__).parent.glob("xla_ffi.*")
ctypes.CDLL(str(handlers)).te_gemm
print(json.dumps([core.__file__, core.built_archs().split()]))
"""


class Trial:
    """One new environment, in a folder that it also works in."""

    def __init__(self, folder: Path, base_python: str, use_uv: bool) -> None:
        self.folder, self.use_uv = folder, use_uv
        self.python = folder / "env" / ("Scripts" if os.name == "nt" else "bin") / "python"
        self.run(base_python, "-m", "venv", "env")

    def run(self, *command: str | Path) -> str:
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.check_output(command, cwd=self.folder, env=environment, text=True)

    def url_of(self, source: str) -> str:
        if source == "git":
            # pip 23 refuses a URL without a host.
            return ROOT.as_uri().replace("file://", "git+file://localhost", 1)
        if source not in SOURCES:
            # Under a new URL, for which pip has cached no wheel with other targets.
            return Path(shutil.copy(source, self.folder)).as_uri()
        self.run(sys.executable, "-m", "build", "--sdist", "--outdir", ".", ROOT)
        (built,) = self.folder.glob("*.tar.gz")
        if source == "wheel":
            self.run(self.python, "-m", "pip", "wheel", "--no-deps", built)
            (built,) = self.folder.glob("*.whl")
        return built.as_uri()

    def install(self, *requirements: str) -> None:
        if self.use_uv:
            # uv would reuse the wheel that it built from this commit for other targets.
            self.run("uv", "cache", "clean", "--quiet", "transformer-engine")
            self.run("uv", "pip", "install", "--quiet", "--python", self.python, *requirements)
        else:
            self.run(self.python, "-m", "pip", "install", "--quiet", *requirements)

    def check(self) -> str:
        """Gives a summary, or raises."""
        file, targets = json.loads(self.run(self.python, "-c", _DESCRIBE))
        if not Path(file).resolve().is_relative_to(self.folder):
            raise RuntimeError(f"the core came from {file}")
        if targets != (wanted := toolkit.plan(os.environ).targets):
            raise RuntimeError(f"the core holds {targets}, not {wanted}")
        shutil.copytree(ROOT / "examples/train_lm", self.folder / "train_lm")
        self.run(self.python, "train_lm", "--size", "small", "--steps", "3", "--out", "run")
        if not (self.folder / "run/loss.png").is_file():
            raise RuntimeError("the main job left no plot")
        selftest = self.run(self.python, "-m", "transformer_engine", "selftest").splitlines()[-1]
        info = json.loads(self.run(self.python, "-m", "transformer_engine", "info", "--json"))
        shown = ("python", "torch", "built_for", "cublaslt")
        return ", ".join([*(f"{name} {info['versions'][name]}" for name in shown), selftest])


def _source(text: str) -> str:
    if text not in SOURCES and not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a file nor {', '.join(SOURCES)}")
    return text


def _program(text: str) -> str:
    if (found := shutil.which(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a program")
    return os.path.abspath(found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sources", nargs="*", type=_source, help="wheel, sdist, git or a file; default: the three")
    add("--python", nargs="+", type=_program, default=[sys.executable], help="default: this one")
    add("--extras", default="example", help="default: example")
    add("--also", nargs="+", default=[], metavar="REQUIREMENT", help="such as torch==2.8.0")
    add("--uv", action="store_true", help="install with uv, which shares PyTorch's large wheels")
    options = parser.parse_args()
    if options.uv and shutil.which("uv") is None:
        parser.error("--uv needs uv: pip install uv")

    failed = False
    for python, source in itertools.product(options.python, options.sources or SOURCES):
        with tempfile.TemporaryDirectory() as folder:
            try:
                trial = Trial(Path(folder).resolve(), python, options.uv)
                package = f"transformer-engine[{options.extras}] @ {trial.url_of(source)}"
                trial.install(package, *options.also)
                print(f"ok     {source}: {trial.check()}", flush=True)
            except (subprocess.CalledProcessError, RuntimeError) as error:
                print(f"{getattr(error, 'output', '')}FAILED {source}, {python}: {error}")
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
