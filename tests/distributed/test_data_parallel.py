"""DDP and FSDP2 train as one process does that takes each rank's batch in turn."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pytorch.helpers import FIVE_RECIPES, assert_same
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import transformer_engine.pytorch as te
from transformer_engine.pytorch.distributed import prepare_te_modules_for_fsdp
from transformer_engine.pytorch.tensor.utils import cast_master_weights_to_fp8

from .ranks import device
from .test_collectives import assert_same_bytes

each_recipe = pytest.mark.parametrize("name", FIVE_RECIPES)
WIDTH = 512  # four ranks each hold one row of 128 x 128 blocks


def build(seed=0, **options):
    torch.manual_seed(seed)
    options = {"device": device()} | options
    return torch.nn.Sequential(
        te.LayerNormLinear(40, WIDTH, **options), te.Linear(WIDTH, WIDTH, **options)
    )


def build_alone(recipe, **options):
    """Gathered weights are held in low precision, which two recipes can tell from a layer's cast.

    A delayed scale comes from the weight's own values, and Hopper folds MXFP8 after rounding it.
    """
    with te.quantized_model_init(enabled=recipe.delayed() or recipe.mxfp8(), recipe=recipe):
        alone = build(**options)
    alone.load_state_dict(build().state_dict())
    return alone


def shard(model, mesh=None, **options):
    mesh = mesh or init_device_mesh(device().type, (dist.get_world_size(),))
    for module in (model[1], model):  # the first is gathered again for backward; the root is not
        fully_shard(module, mesh=mesh, **options)
        module.set_force_sum_reduction_for_comms(True)  # gloo cannot average in PyTorch 2.8
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def batches(step):
    """One for each rank. In step 1 the last rank has no tokens."""
    generator, size = torch.Generator().manual_seed(step), dist.get_world_size()
    rows = [24 + rank for rank in range(size - 1)] + [0 if step == 1 else 32]
    return [torch.randn(count, 40, generator=generator).to(device()) for count in rows]


def backward(model, inputs, recipe):
    model.zero_grad()
    with te.autocast(recipe=recipe):
        outputs = [model(x) for x in inputs]
    sum(y.float().square().sum() for y in outputs).backward()
    return outputs


def assert_same_step(model, alone, step, recipe, dtype=torch.float32):
    """Only the order in which the ranks' gradients are summed differs."""
    inputs, rank = [x.to(dtype) for x in batches(step)], dist.get_rank()
    assert_same(
        backward(model, inputs[rank : rank + 1], recipe)[0], backward(alone, inputs, recipe)[rank]
    )
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        mean = theirs.grad.float() / len(inputs)
        limit = 4 * torch.finfo(dtype).eps * mean.abs().max().item()
        torch.testing.assert_close(whole(ours.grad), mean, rtol=0, atol=limit)


@torch.no_grad()
def descend(model, alone):
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        ours.sub_(ours.grad, alpha=1e-3)
        theirs.copy_(whole(ours))


def check_ddp(name):
    model, alone = DistributedDataParallel(build()), build()
    for step in range(3):
        assert_same_step(model, alone, step, FIVE_RECIPES[name])
        descend(model, alone)


@each_recipe
def test_ddp(ranks, name):
    ranks.run(check_ddp, name)


def watch_weights(model):
    """The weight that each layer last ran with."""
    seen = {}
    for layer in model:
        layer.register_forward_pre_hook(lambda layer, _: seen.update({layer: layer.weight}))
    return seen


def check_fsdp(name, dtype=torch.float32, replicas=None):
    recipe, size = FIVE_RECIPES[name], dist.get_world_size()
    mesh = replicas and init_device_mesh(
        device().type, (replicas, size // replicas), mesh_dim_names=("replicate", "shard")
    )
    model = shard(build(), mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    prepare_te_modules_for_fsdp(model)
    seen = watch_weights(model)
    alone = build_alone(recipe, params_dtype=dtype)
    for step in range(3):
        assert_same_step(model, alone, step, recipe, dtype)
        descend(model, alone)
    assert [isinstance(weight, te.QuantizedTensor) for weight in seen.values()] == [True, True]
    assert all(t.untyped_storage().size() == 0 for t in seen[model[1]].copies().tensors())


@each_recipe
def test_fsdp_gathers_weights_in_low_precision(ranks, name):
    ranks.run(check_fsdp, name)


def test_fsdp_with_mixed_precision(ranks):
    ranks.run(check_fsdp, "nvfp4", torch.bfloat16)


def test_fsdp_with_replicas(worlds):
    worlds["gloo4"].run(check_fsdp, "current", replicas=2)


def check_initialisation():
    recipe = FIVE_RECIPES["mxfp8"]
    for place in ("meta", device()):
        with te.quantized_model_init(recipe=recipe):
            model = shard(build(device=place))
        prepare_te_modules_for_fsdp(model)
        if place == "meta":
            model.to_empty(device=device())
            for layer in model:
                layer.reset_parameters()
        alone, seen = build_alone(recipe), watch_weights(model)
        model(batches(0)[0]).sum().backward()
        assert isinstance(seen[model[1]], te.MXFP8Tensor)

        doubled = {key: value * 2 for key, value in model.state_dict().items()}
        model.load_state_dict(doubled, assign=True)
        alone.load_state_dict({key: whole(value) for key, value in doubled.items()})
        assert_same_step(model, alone, 0, recipe)
        with pytest.raises(RuntimeError, match="already run"):
            prepare_te_modules_for_fsdp(model)


def check_shared_scales(dtype):
    recipe, model = FIVE_RECIPES["nvfp4"], torch.nn.Sequential()
    torch.manual_seed(0)
    for name, width in (("gate_proj", 40), ("up_proj", WIDTH)):
        model.add_module(name, torch.nn.Linear(width, WIDTH, device=device()))
    te.convert(model)
    alone = copy.deepcopy(model).to(dtype)
    mesh = init_device_mesh(device().type, (dist.get_world_size(),))
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    prepare_te_modules_for_fsdp(model, recipe)
    x = batches(0)[0].to(dtype)
    with te.autocast(recipe=recipe):
        assert_same(model(x), alone(x))
    assert isinstance(model.up_proj.weight, te.NVFP4Tensor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fsdp_gathers_weights_with_the_scale_that_they_share(ranks, dtype):
    ranks.run(check_shared_scales, dtype)


def test_fsdp_takes_layers_from_quantized_model_init(ranks):
    ranks.run(check_initialisation)


class Recomputed(torch.nn.Sequential):
    def forward(self, x):
        return te.checkpoint(self[1], self[0](x), use_reentrant=False)


def check_recomputation():
    model, recipe = shard(Recomputed(*build())), FIVE_RECIPES["mxfp8"]
    prepare_te_modules_for_fsdp(model, recipe)
    assert_same_step(model, build_alone(recipe), 0, recipe)


def test_fsdp_with_a_checkpoint(ranks):
    ranks.run(check_recomputation)


def check_awkward_weights():
    alone = torch.nn.Sequential(
        te.Linear(40, 33), te.Linear(33, 48), te.Linear(48, 128, parameters_split=("a", "b"))
    ).to(device())
    with pytest.raises(TypeError, match="call fully_shard"):
        prepare_te_modules_for_fsdp(alone)
    model = shard(copy.deepcopy(alone))
    prepare_te_modules_for_fsdp(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_step(model, alone, 0, FIVE_RECIPES["mxfp8"])
    messages = " ".join(str(warning.message) for warning in caught)
    assert all(reason in messages for reason in ("evenly", "multiple of 32 rows", "joins"))


def test_weights_that_cannot_be_cast_in_shards_travel_in_high_precision(worlds):
    worlds["gloo2"].run(check_awkward_weights)


def check_masters(name):
    with te.quantized_model_init(recipe=FIVE_RECIPES[name]):
        weight = te.Linear(40, 130, device=device()).weight
    master, size = torch.randn(weight.numel(), device=device()), dist.get_world_size()
    ends = [0, *[0, 77, 4001][: size - 1], weight.numel()]
    start, end = ends[dist.get_rank() :][:2]
    own = master[start:end] if start < end else None
    cast_master_weights_to_fp8([weight], [own], [start], dist.group.WORLD)
    expected = weight.detach().clone().quantize_(master.view(weight.shape))
    assert_same_bytes(weight.copies(), expected.copies())


@each_recipe
def test_sharded_masters(ranks, name):
    ranks.run(check_masters, name)


def check_fused_adam(options):
    """On shards as on the whole, also once other weights are loaded."""
    alone = torch.nn.Sequential(*(te.Linear(5, rows, device=device()) for rows in (5, 1)))
    other, results = copy.deepcopy(alone.bfloat16()), []
    for model, start in (
        (shard(copy.deepcopy(alone)), shard(copy.deepcopy(other))),
        (alone, other),
    ):
        optimizer = te.optimizers.FusedAdam(model.parameters(), master_weights=True, **options)
        for step in range(4):
            if step == 2:
                model.load_state_dict(start.state_dict())
            for parameter in model.parameters():
                parameter.grad = parameter.detach() + 1
            if step == 1:
                model[0].weight.grad = None
            optimizer.step()
        masters = (optimizer.get_unscaled_state(p, "master_param") for p in model.parameters())
        results.append([whole(master) for master in masters])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "options",
    [{"store_param_remainders": True}, {"capturable": True, "exp_avg_sq_dtype": torch.bfloat16}],
)
def test_fused_adam_keeps_masters_of_16_bit_shards(ranks, options):
    ranks.run(check_fused_adam, options)


def prepared(name, seed, sharded):
    with te.quantized_model_init(enabled=not sharded, recipe=FIVE_RECIPES[name]):
        model = build(seed)
    if sharded:
        prepare_te_modules_for_fsdp(shard(model))
    return model


def results(model, name):
    """Of a step in which all ranks have the same batch."""
    x = torch.randn(32, 40, generator=torch.Generator().manual_seed(9)).to(device())
    state = [whole(value).clone() for value in model.state_dict().values()]
    y = backward(model, [x], FIVE_RECIPES[name])[0]
    return [t.detach().float().cpu() for t in (*state, y, whole(model[0].weight.grad))]


def save(name, folder, sharded):
    model = prepared(name, 0, sharded)
    backward(model, [batches(0)[dist.get_rank()]], FIVE_RECIPES[name])
    dcp.save({"model": model}, checkpoint_id=folder)
    return results(model, name)


def load(name, folder, sharded):
    model = prepared(name, 1, sharded)
    dcp.load({"model": model}, checkpoint_id=folder)
    return results(model, name)


@each_recipe
@pytest.mark.parametrize("sharded", [True, False], ids=["fsdp", "quantized"])
@pytest.mark.parametrize("names", ["gloo2-gloo4-gloo1", "nccl-nccl"])
def test_a_checkpoint_loads_on_other_ranks(worlds, tmp_path, name, sharded, names):
    saver, *loaders = names.split("-")
    if saver == "nccl" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    expected = worlds[saver].run(save, name, tmp_path, sharded)[0]
    for loader in loaders:
        for got in worlds[loader].run(load, name, tmp_path, sharded):
            assert_same(got, expected)
