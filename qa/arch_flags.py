"""The GPU targets in build files, presets, scripts, workflows and docs agree with build_tools."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from build_tools import archs, toolkit
from build_tools.errors import BuildError

RELEASE = archs.all_targets(toolkit.WHEELS_RELEASE)
# Each has a row or a cell for every target of a release.
TABLES = ("docs/building.md", "docs/hardware.md")
_SUFFIXES = ("", ".cmake", ".md", ".sh", ".txt", ".yml")
_SETTING = re.compile(r"""(-D)?NVTE_CUDA_ARCHS(?:=|: | = )["']?(\w[\w.+;-]*)""")
_GENCODE = re.compile(r"arch=compute_(\w+),code=(?:sm|compute)_(\w+)")
_EXACTLY = re.compile(r"--exactly((?: \d+[af]?)+)")


def _target_problems(targets: Sequence[str]) -> Iterator[str]:
    return (f"no release has {target}" for target in targets if target not in RELEASE)


def _list_problems(text: str, for_cmake: bool) -> Iterator[str]:
    """CMake takes entries only in parse's spelling; setup.py takes others too."""
    if text == "none" and not for_cmake:
        return
    try:
        entries = archs.parse(text, "the list")
    except BuildError as error:
        yield str(error)
        return
    if for_cmake and entries != text.replace(";", " ").split():
        yield f"{text} must be spelled {' '.join(entries)} here"
    yield from _target_problems(archs.complete(entries, toolkit.WHEELS_RELEASE))


def _line_problems(line: str) -> Iterator[str]:
    for flag, text in _SETTING.findall(line):
        yield from _list_problems(text.rstrip(".;"), for_cmake=bool(flag))
    for text in _EXACTLY.findall(line):
        yield from _target_problems(text.split())
    for virtual, real in _GENCODE.findall(line):
        if virtual != real:
            yield f"compute_{virtual} is paired with {real}"


def _preset_problems(file: Path) -> Iterator[str]:
    presets = json.loads(file.read_text("utf-8"))["configurePresets"]
    lists = {p["name"]: p.get("cacheVariables", {}).get("NVTE_CUDA_ARCHS", "") for p in presets}
    for text in lists.values():
        yield from _list_problems(text, for_cmake=True)
    for name, wanted in (("all", "all"), ("sm120", "120")):
        if lists.get(name) != wanted:
            yield f"the preset {name} must build {wanted}"


def _table_problems(page: Path) -> Iterator[str]:
    rows = "\n".join(re.findall(r"^\|.*", page.read_text("utf-8"), re.M))
    cards = (f"SM{target.rstrip('af')}" for target in RELEASE)
    yield from (f"no table names {card}" for card in cards if not re.search(rf"{card}\b", rows))


def problems(root: Path, files: Sequence[Path]) -> Iterator[str]:
    """`files` are relative to the root."""
    for file in files:
        name = file.as_posix()
        if name == "CMakePresets.json":
            yield from (f"{name}: {why}" for why in _preset_problems(root / file))
        if name in TABLES:
            yield from (f"{name}: {why}" for why in _table_problems(root / file))
        if file.suffix in _SUFFIXES:
            for number, line in enumerate((root / file).read_text("utf-8").splitlines(), 1):
                yield from (f"{name}:{number}: {why}" for why in _line_problems(line))
