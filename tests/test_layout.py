"""Imports run one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "transformer_engine"
# A part may import from its own rank and from those before it.
RANKS = [
    "common",
    "pytorch.backends",
    "pytorch.state",
    "pytorch.kernels",
    "pytorch.functional",
    "pytorch",
    "cli",
]


def rank(module):
    matches = [part for part in RANKS if f"{module}.".startswith(f"transformer_engine.{part}.")]
    return RANKS.index(max(matches, key=len)) if matches else None


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.glob("*/**/*.py")), ids=lambda p: str(p.relative_to(PACKAGE))
)
def test_imports_point_down(path):
    own = rank(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
    for module in imports(path):
        assert (rank(module) or 0) <= own, module
        assert module.split(".")[0] not in (("torch", "jax") if own == 0 else ("jax",)), module


def test_a_bare_import_loads_no_framework_until_asked():
    program = (
        "import sys, transformer_engine as te, transformer_engine.common.library\n"
        "assert te.common.recipe.Format.E4M3.value.max_fwd == 448 and 'torch' not in sys.modules\n"
        "assert te.pytorch.Linear and not hasattr(te, 'nothing')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
