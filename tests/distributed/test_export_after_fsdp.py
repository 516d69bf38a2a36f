"""The weights that FSDP2's layers multiply are the exported ones."""

import copy
import gc
import tempfile

import pytest
import torch
import torch.distributed as dist
from pytorch.helpers import FIVE_RECIPES, assert_same
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import transformer_engine.pytorch as te

from .ranks import device


class Joined(torch.nn.Module):
    """The largest weight lies in a layer of one row, so some ranks have no shard of it."""

    def __init__(self):
        super().__init__()
        self.in_proj_b, self.in_proj_a = (torch.nn.Linear(64, n, False) for n in (128, 1))
        self.in_proj_a.weight.detach().mul_(1.7)

    def forward(self, x):
        return torch.cat([self.in_proj_b(x), self.in_proj_a(x)], -1)


def check_export(name, dtype, one_by_one, compiled=False):
    gc.collect()  # the sharded models of earlier checks
    torch.manual_seed(0)
    recipe, model = FIVE_RECIPES[name], Joined().to(device())
    te.convert(model)
    whole, mesh = copy.deepcopy(model), init_device_mesh(device().type, (dist.get_world_size(),))
    for layer in model.children() if compiled else ():
        layer.forward = torch.compile(layer.forward, fullgraph=True, backend="aot_eager")
    for module in [*model.children(), model] if one_by_one else [model]:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    with tempfile.TemporaryDirectory() as folder:
        te.export(whole, f"{folder}/c", recipe)
        served = te.load(Joined(), f"{folder}/c", device=device(), dtype=dtype)
    x = torch.randn(32, 64, device=device()).to(dtype)
    with te.autocast(recipe=recipe):
        assert_same(model(x).detach(), served(x))


@pytest.mark.parametrize(
    ("name", "dtype", "one_by_one"),
    [
        ("mxfp8", torch.bfloat16, False),
        ("nvfp4", torch.bfloat16, True),
        ("nvfp4", torch.float32, True),
    ],
)
def test_an_unsharded_copy_exports_what_fsdp_multiplies(ranks, name, dtype, one_by_one):
    ranks.run(check_export, name, dtype, one_by_one)


def test_compiled_layers_share_a_scale_with_sharded_ones(worlds):
    worlds["gloo2"].run(check_export, "nvfp4", torch.bfloat16, True, True)
