"""Delayed scales come back from every kind of checkpoint."""

import enum
import io
import os
import pickle
from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_same, train_step
from torch import nn

import transformer_engine.pytorch as te
from transformer_engine.common import recipe as recipes
from transformer_engine.common.recipe import DelayedScaling, Format

RECIPE = DelayedScaling(amax_history_len=4)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def converted(**options):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
    te.convert(model, **options)
    return model


def with_history(model, recipe=RECIPE):
    """Its scales are those of a larger input than the next."""
    for size in (1, 50, 3):
        train_step(model, size * torch.randn(4, 8), recipe)
    return model


def assert_same_step(loaded, saved):
    x = torch.randn(4, 8)
    assert_same(train_step(loaded, x, RECIPE), train_step(saved, x, RECIPE))


@pytest.mark.parametrize("build", [lambda: te.LayerNormMLP(8, 8, device="cpu"), converted])
@pytest.mark.parametrize("saver_ran", [True, False])
def test_the_default_planner_loads_scales_or_their_absence(tmp_path, build, saver_ran):
    saved, loaded = build(), build()
    with_history(saved if saver_ran else loaded)
    dcp.save({"model": saved}, checkpoint_id=tmp_path)
    dcp.load({"model": loaded}, checkpoint_id=tmp_path)
    assert_same_step(loaded, saved)


@pytest.mark.parametrize("extra_state", [False, True])
def test_a_converted_model_resumes_with_the_keys_of_the_original(extra_state):
    saved, loaded, file = (
        with_history(converted()),
        converted(extra_state=extra_state),
        io.BytesIO(),
    )
    torch.save(saved.state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    assert list(state) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    loaded.load_state_dict(state)
    assert_same_step(loaded, saved)


def test_a_converted_layer_that_is_drawn_anew_forgets_its_scales():
    model, fresh = with_history(converted()), converted()
    for layer, twin in zip(model[::2], fresh[::2], strict=True):
        layer.reset_parameters()
        twin.weight, twin.bias = (nn.Parameter(p.detach()) for p in layer.parameters())
    assert_same_step(model, fresh)


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def scales_of(layer):
    """Under Transformer Engine's names."""
    state = {}
    for side in ("fwd", "bwd"):
        history = layer.fp8_meta[f"scaling_{side}"]
        state[f"scale_{side}"] = history.scale.clone()
        state[f"amax_history_{side}"] = history.amax_history.contiguous()
    return state


class _FormatHelper(NamedTuple):
    max_fwd: float
    max_bwd: float


@pytest.mark.parametrize("form", ["tensor", "torch.save", "operation"])
@pytest.mark.parametrize("fp8_format", [Format.HYBRID, Format.E4M3])
def test_transformer_engines_pickle_loads(monkeypatch, form, fp8_format):
    recipe = DelayedScaling(fp8_format=fp8_format, amax_history_len=4)
    saved = with_history(te.Linear(8, 8, device="cpu"), recipe)
    state = scales_of(saved)
    if form == "torch.save":
        stored = io.BytesIO()
        variables = {"fp8_max_bwd": fp8_format.value.max_bwd}
        torch.save(state | {"extra_fp8_variables": variables}, stored)
    else:
        # It names a class that this package does not have.
        with monkeypatch.context() as patch:
            theirs = enum.Enum("Format", {"ONE": _FormatHelper(*fp8_format.value)})
            for kind in (theirs, _FormatHelper):
                patch.setattr(kind, "__module__", recipes.__name__)
                patch.setattr(recipes, kind.__name__, kind, raising=False)
            patch.setattr(theirs, "__reduce_ex__", lambda self, _: (theirs, (self.value,)))
            vars(recipe)["fp8_format"] = theirs.ONE
            state["recipe"] = recipe
            if form == "operation":
                used = {name: value[..., :-1] for name, value in scales_of(saved).items()}
                state = {"forward": state | used, "backward": {}}
            stored = as_tensor(pickle.dumps(state))
    loaded = te.Linear(8, 8, device="cpu")
    loaded.load_state_dict(saved.state_dict() | {"_extra_state": stored})
    assert_same(loaded.get_extra_state(), saved.get_extra_state())


@pytest.mark.parametrize("all_x_first", [False, True])
def test_transformer_engines_experts_load_in_either_order(all_x_first):
    saved, loaded = (te.GroupedLinear(4, 8, 8, device="cpu") for _ in range(2))
    x = torch.randn(10, 8)
    train_step(saved, x, RECIPE, forward=lambda x: saved(x, [1, 2, 3, 4]))
    state = scales_of(saved)
    if all_x_first:
        state = {k: v.unflatten(-1, (4, -1)).mT.flatten(-2) for k, v in state.items()}
    loaded.load_state_dict(saved.state_dict() | {"_extra_state": as_tensor(pickle.dumps(state))})
    assert_same(loaded.get_extra_state(), saved.get_extra_state())


def test_transformer_engines_state_without_scales_loads_strictly():
    layer = te.TransformerLayer(8, 8, 2, device="cpu")
    state, nothing = layer.state_dict(), as_tensor(pickle.dumps(None))
    state["layernorm_mlp._extra_state"] = as_tensor(pickle.dumps({"recipe": RECIPE}))
    state["self_attention.proj._extra_state"] = nothing
    state["self_attention.core_attention.fused_attention._extra_state"] = nothing
    assert layer.load_state_dict(state) == ([], [])


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_pickle_runs_nothing_and_changes_nothing(tmp_path):
    layer, trace = with_history(te.Linear(8, 8, device="cpu")), tmp_path / "ran"
    makes_a_folder, saved_call = Calls(os.mkdir, str(trace)), io.BytesIO()
    torch.save(makes_a_folder, saved_call)
    good = scales_of(layer)
    for content in (
        good | {"recipe": makes_a_folder},
        Calls(torch.storage._load_from_bytes, saved_call.getvalue()),
        good | {"scale_bwd": torch.ones(5)},
        good | {"amax_history_fwd": torch.ones(1, 1).expand(2**20, 3)},
        [good],
    ):
        for stored in (as_tensor(pickle.dumps(content)), saved_call):
            with pytest.raises(ValueError, match="Delete the `_extra_state` keys"):
                layer.load_state_dict({"weight": torch.zeros(8, 8), "_extra_state": stored}, False)
    assert layer.weight.all() and not trace.exists()
