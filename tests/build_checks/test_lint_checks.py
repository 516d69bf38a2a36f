"""The lint's own checks find what they are for."""

import json
from pathlib import Path

import pytest

from qa import arch_flags, includes


def problems(check, root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return "\n".join(check.problems(root, [Path(name) for name in files]))


@pytest.mark.parametrize(
    ("include", "resolves"),
    [
        ('"cast/tile.h"', True),
        ('"tile.h"', True),
        ("<transformer_engine/cast.h>", True),
        ("<vector>", True),
        ('"cast/Tile.h"', False),
        ('"cast\\tile.h"', False),
        ("<transformer_engine/gone.h>", False),
    ],
)
def test_includes(tmp_path, include, resolves):
    files = {
        "transformer_engine/common/cast/tile.h": "",
        "transformer_engine/common/include/transformer_engine/cast.h": "",
        "transformer_engine/common/cast/user.cu": f"#ifdef _WIN32\n#include {include}\n#endif",
    }
    found = problems(includes, tmp_path, files)
    assert found == "" if resolves else "user.cu:2: no file is named" in found


def test_targets_that_agree(tmp_path):
    text = 'NVTE_CUDA_ARCHS="90;120" NVTE_CUDA_ARCHS=none -DNVTE_CUDA_ARCHS=120f --exactly 80 90a'
    assert problems(arch_flags, tmp_path, {"build.sh": text}) == ""


def presets(**lists):
    rows = [{"name": name, "cacheVariables": {"NVTE_CUDA_ARCHS": lists[name]}} for name in lists]
    return json.dumps({"configurePresets": rows})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("build.sh", "cmake -DNVTE_CUDA_ARCHS=12.0", "must be spelled 120"),
        ("run", "check --exactly 90a 120a", "no release has 120a"),
        ("wheels.yml", 'NVTE_CUDA_ARCHS: "90;102"', "no release has 102f"),
        ("page.md", "`NVTE_CUDA_ARCHS=h100`", "'h100'"),
        ("CMakeLists.txt", "-gencode=arch=compute_120,code=sm_120a", "compute_120 is paired"),
        ("CMakePresets.json", presets(all="80;90a", sm120="120"), "the preset all must build"),
        ("docs/hardware.md", "| SM80, SM89, SM90, SM100, SM120 |\nSM110", "no table names SM110"),
    ],
)
def test_targets_that_do_not(tmp_path, name, text, message):
    assert message in problems(arch_flags, tmp_path, {name: text})
