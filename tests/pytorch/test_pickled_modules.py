"""Whole modules that the first release pickled, each after two steps of delayed scaling."""

import copy
from pathlib import Path

import pytest
import torch

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling, NVFP4BlockScaling

FIXTURE = Path(__file__).parent / "fixtures" / "modules_v1.pt"
NAMES = (
    *("linear", "layernorm_linear", "mlp", "experts", "transformer", "operations"),
    *("converted", "converted_with_extra_state", "quantized"),
)
RECIPE = DelayedScaling(amax_history_len=4)


def run(module, x, recipe):
    with te.autocast(enabled=recipe is not None, recipe=recipe):
        return module(x, [3, 5]) if isinstance(module, te.GroupedLinear) else module(x)


@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_module_takes_the_step_that_it_would_have(name):
    stored = torch.load(FIXTURE, weights_only=False, pickle_module=te.migration)
    module, x = stored["modules"][name], stored["x"]
    y = run(module, x, RECIPE)
    y.backward(x)
    got = torch.cat([y.detach().flatten(), *(p.grad.flatten() for p in module.parameters())])
    torch.testing.assert_close(got, stored["next_step"][name])


@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_module_trains_and_is_saved_again(name):
    stored = torch.load(FIXTURE, weights_only=False, pickle_module=te.migration)
    module, x = copy.deepcopy(stored["modules"][name]), stored["x"]
    module.load_state_dict(stored["modules"][name].state_dict())
    optimizer = te.optimizers.FusedAdam(module.parameters(), lr=0.01)
    other = None if name == "quantized" else NVFP4BlockScaling()
    losses = []
    for recipe in (None, RECIPE, other, RECIPE, RECIPE, None):
        optimizer.zero_grad()
        loss = (run(module, x, recipe) - x.flip(-1)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
