"""Whole modules in each pickle format. Those of the fixtures took two steps of delayed scaling."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

import transformer_engine.pytorch as te
from transformer_engine.common import pickling
from transformer_engine.common.recipe import DelayedScaling, NVFP4BlockScaling

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = (
    *("linear", "layernorm_linear", "mlp", "experts", "transformer", "operations"),
    *("converted", "converted_with_extra_state", "quantized"),
)
RECIPE = DelayedScaling(amax_history_len=4)


def load(version):
    options = {"pickle_module": te.migration} if version == 1 else {}
    return torch.load(FIXTURES / f"modules_v{version}.pt", weights_only=False, **options)


def run(module, x, recipe):
    with te.autocast(enabled=recipe is not None, recipe=recipe):
        return module(x, [3, 5]) if isinstance(module, te.GroupedLinear) else module(x)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_module_takes_the_step_that_it_would_have(name, version):
    stored = load(version)
    module, x = stored["modules"][name], stored["x"]
    y = run(module, x, RECIPE)
    y.backward(x)
    got = torch.cat([y.detach().flatten(), *(p.grad.flatten() for p in module.parameters())])
    torch.testing.assert_close(got, stored["next_step"][name])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_module_trains_and_is_saved_again(name, version):
    stored = load(version)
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


def other_objects():
    """What the fixtures lack: sharded and attention layers, a KV cache and an optimizer."""
    cache = te.InferenceParams(
        2, 16, 2, 16, torch.float32, is_paged=True, total_num_pages=2, page_size=16
    )
    cache.allocate_memory(1)
    return [
        te.Linear(32, 32, tp_size=2, parallel_mode="column"),
        te.MultiheadAttention(32, 2, qk_norm_type="L2Normalization"),
        te.optimizers.FusedAdam(te.Linear(32, 32).parameters()),
        te.attention.TopKBlocks(2),
        cache,
    ]


def test_a_new_pickle_names_only_public_classes_and_the_loaders():
    found = []

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.append(super().find_class(module, name))
            return found[-1]

    Recorder(io.BytesIO(pickle.dumps([load(1)["modules"], other_objects()]))).load()
    ours = [each for each in found if each.__module__.startswith("transformer_engine")]
    public = [
        getattr(m, name) for m in (te, te.ops, te.attention, te.optimizers) for name in m.__all__
    ]
    loaders = [pickling.restore, te.tensor.quantized_tensor.rebuild]
    loaders += [each for each in ours if each.__module__ == te.migration.__name__]
    assert te.Linear in ours and pickling.restore in ours
    assert [each for each in ours if each not in public + loaders] == []


def test_a_pickle_of_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "VERSION", 3)
        saved = pickle.dumps(te.Linear(16, 16))
    with pytest.raises(ValueError, match="format version 3; upgrade"):
        pickle.loads(saved)


@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [
        ("conversion", "ConversionReport", te.ConversionReport),
        ("functional.block_lists", "BlockLists", te.attention.BlockLists),
        ("functional.top_k_blocks", "TopKBlocks", te.attention.TopKBlocks),
    ],
)
def test_migration_finds_the_public_classes_that_moved(module, name, expected):
    reference = f"ctransformer_engine.pytorch.{module}\n{name}\n."
    assert te.migration.load(io.BytesIO(reference.encode())) is expected
