"""Every static check, on Linux and on Windows. Needs `pip install -r qa/requirements.txt`."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path

from qa import arch_flags, includes

ROOT = Path(__file__).resolve().parent.parent
# Each example is a program of its own, and their modules have the same names.
TYPED_APART = ("examples/train_lm", "examples/fine_tune")


def _run(tool: str, *arguments: str | Path) -> bool:
    """Prefers the tool beside this Python, whose environment need not be activated."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    program = shutil.which(tool, path=folders)
    if program is None:
        print(f"{tool} was not found; run `pip install -r qa/requirements.txt`")
        return False
    return subprocess.run([program, *arguments], cwd=ROOT).returncode == 0


def _none_of(problems: Iterable[str]) -> bool:
    found = list(problems)
    for problem in found:
        print(problem)
    return not found


def _files(*suffixes: str) -> list[Path]:
    """Those that git has or would add, relative to the root."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, encoding="utf-8").split("\0")
    files = [Path(name) for name in names if (ROOT / name).is_file()]
    return [file for file in files if not suffixes or file.suffix in suffixes]


def _native_files() -> list[Path]:
    return _files(".c", ".cpp", ".cu", ".cuh", ".h")


# The lists make every command run, whatever the one before it found.
CHECKS: dict[str, Callable[[], bool]] = {
    "ruff": lambda: all([_run("ruff", "check"), _run("ruff", "format", "--check")]),
    "clang-format": lambda: _run("clang-format", "--dry-run", "--Werror", *_native_files()),
    "includes": lambda: _none_of(includes.problems(ROOT, _native_files())),
    "archs": lambda: _none_of(arch_flags.problems(ROOT, _files())),
    "mypy": lambda: all([_run("mypy"), *(_run("mypy", folder) for folder in TYPED_APART)]),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"among {', '.join(CHECKS)}; default: all")
    names = parser.parse_args().checks or list(CHECKS)
    if unknown := [name for name in names if name not in CHECKS]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(CHECKS)}")
    failed = []
    for name in names:
        print(f"== {name}", flush=True)
        if not CHECKS[name]():
            failed.append(name)
    print(f"Failed: {', '.join(failed)}" if failed else "Lint is clean.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
