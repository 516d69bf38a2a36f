"""The manual's Python samples run."""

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
