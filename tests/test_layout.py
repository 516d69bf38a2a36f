"""Imports run one way, and the modules that others import by name stay where they are."""

import ast
import importlib
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "transformer_engine"
# A part may import from itself, from common and from the parts before it in its own chain.
CHAINS = {
    "torch": ["pytorch.runtime", "pytorch.quant", "pytorch.parallel", "pytorch", "cli"],
    "jax": ["jax.backends", "jax.kernels", "jax.functional", "jax", "jax.flax", "jax.__init__"],
}
FRAMEWORKS = {"torch": "torch", "triton": "torch", "jax": "jax", "jaxlib": "jax", "flax": "jax"}
# The manual, Megatron or saved tensors name these modules.
PINNED = """
    common.recipe
    jax jax.flax jax.quantize
    pytorch.attention pytorch.attention.nvfp4 pytorch.attention.rope
    pytorch.cpp_extensions
    pytorch.distributed pytorch.distributed.planner
    pytorch.float8_tensor pytorch.fp8 pytorch.graph
    pytorch.module pytorch.module.base pytorch.module.grouped_linear
    pytorch.module.layernorm_linear pytorch.module.layernorm_mlp pytorch.module.linear
    pytorch.ops pytorch.optimizers pytorch.permutation
    pytorch.quantization pytorch.quantized_tensor pytorch.router
    pytorch.tensor pytorch.tensor.float8_blockwise_tensor pytorch.tensor.float8_tensor
    pytorch.tensor.mxfp8_tensor pytorch.tensor.nvfp4_tensor pytorch.tensor.quantized_tensor
    pytorch.tensor.utils
"""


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


@pytest.mark.parametrize(
    "name", [*(f"transformer_engine.{name}" for name in PINNED.split()), "transformer_engine_torch"]
)
def test_a_pinned_module_imports(name):
    pytest.importorskip("flax" if ".jax" in name else "torch")
    # A folder that a move leaves behind would import too, as a namespace package without a file.
    assert importlib.import_module(name).__file__
