"""PyTorch's private names are kept in one file, and importing the package leaves PyTorch alone."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import transformer_engine
from transformer_engine.pytorch.runtime import torch_private

PACKAGE = Path(transformer_engine.__file__).parent
FIXTURES = Path(__file__).parent / "fixtures"


def torch_names(tree):
    """The full name of everything that the code imports from PyTorch or reads off such a name."""
    bound = {"aten": "torch.ops.aten"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            bound |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            bound |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    names = list(bound.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", ast.unparse(node)):
            root, _, rest = ast.unparse(node).partition(".")
            names.append(f"{bound.get(root)}.{rest}")
    return [name for name in names if name.startswith("torch.")]


def is_private(part):
    is_documented = part.startswith(("__", "_foreach_"))
    return part.startswith("_") and not is_documented


def test_only_one_file_uses_private_names():
    found = {
        (str(path.relative_to(PACKAGE)), name)
        for path in PACKAGE.rglob("*.py")
        if path != Path(torch_private.__file__)
        for name in torch_names(ast.parse(path.read_text(encoding="utf-8")))
        if any(map(is_private, name.split(".")))
    }
    assert not found


def test_this_pytorch_has_every_private_name():
    for name in torch_private._PATHS:
        if "cuda" not in name or torch.cuda.is_available():
            assert getattr(torch_private, name) is not None or name in torch_private._OPTIONAL


def test_a_missing_name_is_reported_with_the_way_out(monkeypatch):
    monkeypatch.setitem(torch_private._PATHS, "gone", "torch._C:_gone")
    with pytest.raises(RuntimeError, match=r"needs torch\._C\._gone.*upgrade transformer_engine"):
        _ = torch_private.gone


def test_pytorch_is_first_touched_by_a_layer_or_a_tensor_and_not_by_the_import():
    program = f"""
import torch
from torch.optim.optimizer import Optimizer, _global_optimizer_pre_hooks as hooks
state_dict = Optimizer.state_dict
import transformer_engine.pytorch as te
from transformer_engine.pytorch.runtime import torch_private
touched = vars(torch_private).keys() & torch_private._PATHS
assert not touched, touched
assert Optimizer.state_dict is state_dict and not hooks
torch.load({str(FIXTURES / "modules_v2.pt")!r}, weights_only=False)
assert Optimizer.state_dict.__wrapped__ is state_dict and len(hooks) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=PACKAGE.parent)
