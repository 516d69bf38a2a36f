"""The manual's Python samples run, and it lists every argument that is refused."""

import ast
import fnmatch
import re
from pathlib import Path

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
    names = {}
    exec(code, names)
    assert names["y"].isfinite().all()


def test_refused_arguments_are_listed():
    listed = re.findall(r"`([\w*]+)`", (ROOT / "docs/arguments.md").read_text("utf-8"))
    refused = {
        keyword.arg
        for path in ROOT.glob("transformer_engine/**/*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "refuse"
        for keyword in node.keywords
        if keyword.arg
    }
    assert len(refused) > 40
    assert not {name for name in refused if not any(fnmatch.fnmatch(name, p) for p in listed)}


def test_the_c_api_page_lists_every_header():
    listed = re.findall(r"^\| `(\w+\.h)`", (ROOT / "docs/c-api.md").read_text("utf-8"), re.M)
    headers = ROOT.glob("transformer_engine/common/include/transformer_engine/*.h")
    assert sorted(listed) == sorted(header.name for header in headers)
