"""Delayed scales on several ranks."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from pytorch.helpers import train_step

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling

from .ranks import device
from .sharded import SUMMATION, assert_near, twins


def first_steps_of_shards(sequence, reduce):
    def make(**options):
        return te.LayerNormMLP(32, 64, **options)

    group, recipe = dist.group.WORLD, DelayedScaling(reduce_amax=reduce)
    options = {"set_parallel_mode": True, "sequence_parallel": sequence, "tp_group": group}
    whole, own = twins(make, group, **options)
    x, dy = torch.randn(2, 64, 32, device=device())

    def take(tensor):
        return tensor.chunk(group.size())[group.rank()] if sequence else tensor

    # The gradients' scales start late, and on one rank the gradient is zero even then.
    dy[:32] = 0
    for factor in (0, 0, 0, 1e-9):
        expected = train_step(whole, x, Float8CurrentScaling(), factor * dy)
        got = train_step(own, take(x), recipe, take(factor * dy))
        for ours, theirs in zip(got[:2], expected[:2], strict=True):
            assert_near(ours, take(theirs), SUMMATION if reduce else 0.15)  # else other roundings


@pytest.mark.parametrize(("sequence", "reduce"), [(True, True), (False, True), (False, False)])
def test_shards_start_from_their_tensors_amax(worlds, sequence, reduce):
    worlds["gloo2"].run(first_steps_of_shards, sequence, reduce)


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
