import pytest
import torch

from .ranks import Ranks

_WORLDS = {"gloo1": ("gloo", 1), "gloo2": ("gloo", 2), "gloo4": ("gloo", 4), "nccl": ("nccl", 1)}
_NCCL = pytest.param(
    "nccl", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
)


@pytest.fixture(scope="session")
def worlds():
    """Each starts its processes at its first use, and keeps them."""
    made = {name: Ranks(*world) for name, world in _WORLDS.items()}
    yield made
    for world in made.values():
        world.stop()


@pytest.fixture(params=["gloo2", "gloo4", _NCCL])
def ranks(request, worlds):
    return worlds[request.param]
