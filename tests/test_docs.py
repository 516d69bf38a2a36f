"""The manual's Python samples run, and it lists every argument that is refused."""

import ast
import fnmatch
import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
SAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
]


def test_there_are_samples():
    assert len(SAMPLES) >= 3


@pytest.mark.parametrize("code", SAMPLES)
def test_a_sample_runs(code):
    is_jax = "transformer_engine.jax" in code
    pytest.importorskip("flax" if is_jax else "torch")
    names = {}
    exec(code, names)
    assert (np.isfinite(names["y"]) if is_jax else names["y"].isfinite()).all()


@pytest.mark.parametrize(
    ("front_end", "page", "least"), [("pytorch", "arguments.md", 41), ("jax", "jax.md", 15)]
)
def test_refused_arguments_are_listed(front_end, page, least):
    text = (ROOT / "docs" / page).read_text("utf-8")
    listed = re.findall(r"`([\w*]+)`", text.split("## What is refused")[-1])
    folders = [front_end] if front_end == "jax" else ["common", "cli", front_end]
    refused = {
        keyword.arg
        for folder in folders
        for path in ROOT.glob(f"transformer_engine/{folder}/**/*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "refuse"
        for keyword in node.keywords
        if keyword.arg
    }
    assert len(refused) >= least
    assert not {name for name in refused if not any(fnmatch.fnmatch(name, p) for p in listed)}


def test_the_c_api_page_lists_every_header():
    listed = re.findall(r"^\| `(\w+\.h)`", (ROOT / "docs/c-api.md").read_text("utf-8"), re.M)
    headers = ROOT.glob("transformer_engine/common/include/transformer_engine/*.h")
    assert sorted(listed) == sorted(header.name for header in headers)
