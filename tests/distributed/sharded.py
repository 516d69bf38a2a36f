"""Runs a layer in one process and as one rank of several, and compares the steps."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from pytorch.helpers import FIVE_RECIPES

import transformer_engine.pytorch as te
from transformer_engine.pytorch.parallel import sharding

from .ranks import device

RECIPES = {"none": None} | FIVE_RECIPES
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
SUMMATION = 1e-5  # FP32 sums in another order; a shard with its own amax is off by over 1e-2


def even_on_one_rank(function):
    """Makes a group of one call its collectives, so that one GPU can test them."""

    @functools.wraps(function)
    def patched(*args, **kwargs):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sharding, "is_shared", lambda ranks: True)
            return function(*args, **kwargs)

    return patched


def barring_a_tie(compare, *args, **kwargs):
    """Where a split sum feeds a cast, its last bit tips about one value in a million to the next
    code. Which data has such a value depends on the BLAS, so a second draw is allowed."""
    failed = torch.zeros(1, device=device())
    try:
        compare(*args, **kwargs)
    except AssertionError:
        failed += 1
    dist.all_reduce(failed)
    if failed:
        compare(*args, **kwargs)


def randn(*shape):
    """Larger towards the end of the first and last axes, so that no shards share an amax."""
    ramp = torch.linspace(0.5, 2, shape[0]).view(-1, *[1] * (len(shape) - 1))
    return (torch.randn(shape) * ramp * torch.linspace(0.5, 2, shape[-1])).to(device())


def part(whole, dim, group=None, stride=1):
    if dim is None:
        return whole
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    return torch.cat([run.tensor_split(ranks, dim)[rank] for run in whole.chunk(stride, dim)], dim)


def chunks(whole, dim, group=None):
    """This rank's two, under context parallelism."""
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    pieces = whole.tensor_split(2 * ranks, dim)
    return torch.cat([pieces[rank], pieces[2 * ranks - 1 - rank]], dim)


def part_like(parameter, whole, group=None):
    """Goes by the attributes that Megatron reads."""
    if not getattr(parameter, "tensor_model_parallel", False):
        return whole
    return part(whole, parameter.partition_dim, group, parameter.partition_stride)


@torch.no_grad()
def twins(make, group=None, **parallelism):
    """The layer for one process, and this rank's part of it."""
    whole, own = make(device=device()), make(device=device(), **parallelism)
    for source, target in zip(whole.parameters(), own.parameters(), strict=True):
        source.add_(0.02 * randn(*source.shape).to(source.dtype))
        target.copy_(part_like(target, source, group))
    return whole, own


def step(layer, x, dy, recipe, call=None):
    """[y, dx, each parameter's gradient]. Delayed scales are those of a step before."""
    for _ in range(2 if recipe is not None and recipe.delayed() else 1):
        x = x.detach().requires_grad_()
        layer.zero_grad()
        with contextlib.nullcontext() if recipe is None else te.autocast(recipe=recipe):
            y = (call or layer)(x)
        y.backward(dy)
    return [y.detach(), x.grad, *(parameter.grad for parameter in layer.parameters())]


def assert_near(got, expected, tolerance, label=None):
    assert got.shape == expected.shape, label
    error, size = (got.double() - expected.double()).norm(), expected.double().norm()
    assert error <= tolerance * size, (label, float(error / size))


def assert_step(own, got, expected, take_y, take_x, group=None, summed_over=()):
    """Sums first what a training loop would, so that no rank fails while others wait."""
    names, wanted = ["y", "dx"], [take_y(expected[0]), take_x(expected[1])]
    for (name, parameter), ours, theirs in zip(
        own.named_parameters(), got[2:], expected[2:], strict=True
    ):
        partial = [group] if getattr(parameter, "sequence_parallel", False) else []
        for other in (*partial, *summed_over):
            dist.all_reduce(ours, group=other)
        names.append(name)
        wanted.append(part_like(parameter, theirs, group))
    for name, ours, theirs in zip(names, got, wanted, strict=True):
        assert_near(ours, theirs, SUMMATION, name)
