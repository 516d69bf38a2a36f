"""Delayed scales on several ranks."""

import gc
import weakref

import torch
import torch.distributed as dist
from pytorch.helpers import train_step

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling

from .ranks import device


def drop_layers_at_different_moments():
    rank, size, recipe = dist.get_rank(), dist.get_world_size(), DelayedScaling(amax_history_len=1)
    layers = [te.Linear(4, 4, device=device()) for _ in range(size + 1)]
    x = torch.full((2, 4), rank + 1.0, device=device())
    train_step(torch.nn.Sequential(*layers), x, recipe)
    histories = [weakref.ref(layer.fp8_meta["scaling_fwd"].past) for layer in layers]
    kept = layers.pop()
    for step in range(1, size + 1):
        layers[(rank + step) % size] = None
        gc.collect()
        assert histories[(rank + step) % size]() is None
        for layer in (kept, te.Linear(4, 4, device=device())):
            train_step(layer, step * x, recipe, x)
            assert layer.fp8_meta["scaling_fwd"].scale[0] == 448 / (step * size)
            assert layer.fp8_meta["scaling_bwd"].scale[0] == 57344 / size


def test_dropped_layers_are_freed_and_the_rest_still_reduce(worlds):
    worlds["gloo2"].run(drop_layers_at_different_moments)
