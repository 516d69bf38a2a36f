"""Imports run one way."""

import ast
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "transformer_engine"
# A part may import from itself, from common and from the parts before it in its own chain.
CHAINS = {
    "torch": [
        "pytorch.backends",
        "pytorch.state",
        "pytorch.kernels",
        "pytorch.functional",
        "pytorch",
        "cli",
    ],
    "jax": ["jax.backends", "jax.kernels", "jax.functional", "jax", "jax.flax", "jax.__init__"],
}
FRAMEWORKS = {"torch": "torch", "triton": "torch", "jax": "jax", "jaxlib": "jax", "flax": "jax"}


def place(module):
    """Its chain and its rank there. A framework is at the foot of its chain; common is in none."""
    matches = [
        (len(part), chain, rank)
        for chain, parts in CHAINS.items()
        for rank, part in enumerate(parts)
        if f"{module}.".startswith(f"transformer_engine.{part}.")
    ]
    return max(matches)[1:] if matches else (FRAMEWORKS.get(module.split(".")[0]), 0)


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
    own_chain, own_rank = place(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
    for module in imports(path):
        chain, rank = place(module)
        assert chain in (None, own_chain) and rank <= own_rank, module


@pytest.mark.parametrize(
    ("needs", "name", "other"), [("torch", "pytorch.Linear", "jax"), ("flax", "jax.dense", "torch")]
)
def test_a_framework_is_loaded_only_when_its_front_end_is_asked_for(needs, name, other):
    if find_spec(needs) is None:
        pytest.skip(f"needs {needs}")
    program = (
        "import sys, transformer_engine as te, transformer_engine.common.library\n"
        "assert te.common.recipe.Format.E4M3.value.max_fwd == 448\n"
        "assert not {'torch', 'jax'} & sys.modules.keys() and not hasattr(te, 'nothing')\n"
        f"assert te.{name} and {other!r} not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=PACKAGE.parent)
