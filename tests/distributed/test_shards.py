"""What tensor-parallel layers get right unasked: their start, their sums and their checkpoints."""

import copy
import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pytorch.helpers import assert_same
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import transformer_engine.pytorch as te
from transformer_engine.pytorch import ops

from .ranks import device
from .sharded import RECIPES, SUMMATION, assert_near, even_on_one_rank, part, randn, step, twins


def split(group=None, **options):
    return {"tp_group": group or dist.group.WORLD, "set_parallel_mode": True} | options


@even_on_one_rank
def start():
    size, x, own = dist.get_world_size(), randn(32, 2, 16), {}
    options = split(device=device(), sequence_parallel=True, hidden_dropout=0.5)
    layer = te.TransformerLayer(16, 16, 4, **options)
    own |= {name: p.detach() for name, p in layer.named_parameters() if p.dim() == 2}
    own["dropped"] = layer(x) == x
    q = randn(32, 2, 4 // size, 4)
    own["attention"] = layer.self_attention.core_attention(q, q, q)
    with te.quantized_model_init():
        packed = te.LayerNormMLP(32, 32, tp_size=size, set_parallel_mode=True, device="meta")
    packed.to_empty(device=device()).reset_parameters()
    own["packed"] = packed.fc1_weight.dequantize().detach()
    own["operation"] = ops.Linear(8, 8, tensor_parallel_mode="row", device=device()).weight.detach()
    assert not torch.equal(packed.fc1_weight.flatten(), packed.fc2_weight.flatten())
    return {name: value.cpu() for name, value in own.items()}, randn(8).cpu()


def test_ranks_without_a_tracker_draw_their_own_shards_and_masks(ranks):
    results = ranks.run(start)
    assert_same(ranks.run(start), results)
    assert results[0][0]["layernorm_mlp.fc1_weight"].std() == pytest.approx(0.023, rel=0.3)
    for (ours, next_draw), (theirs, their_next_draw) in itertools.combinations(results, 2):
        assert [name for name in ours if torch.equal(ours[name], theirs[name])] == []
        assert_same(next_draw, their_next_draw)


def check_late_group():
    """Ranks 0 and 2 form one group, and 1 and 3 the other."""
    group = init_device_mesh("cpu", (2, 2)).get_group(0)

    def build(**given):
        torch.manual_seed(0)
        return te.Linear(16, 16, parallel_mode="column", device="cpu", **given).bfloat16()

    early, late, loaded = build(tp_group=group), build(tp_size=2), build(tp_size=2)
    torch.nn.init.ones_(loaded.weight.data)
    random_state = torch.get_rng_state()
    torch.nn.Sequential(late, loaded).apply(
        lambda layer: isinstance(layer, te.Linear) and layer.set_tensor_parallel_group(group)
    )
    torch.testing.assert_close(late.weight, early.weight)
    assert loaded.weight.eq(1).all()
    shards = [torch.empty(8, 16) for _ in range(2)]
    dist.all_gather(shards, late.weight.detach().float(), group)
    assert not torch.equal(*shards)
    assert_same(torch.get_rng_state(), random_state)


def test_a_group_that_comes_later_decides_which_shard_was_drawn(worlds):
    worlds["gloo4"].run(check_late_group)


def vectors(layer):
    return [p for p in layer.parameters() if not getattr(p, "tensor_model_parallel", False)]


def whole_grad(parameter):
    grad = parameter.grad
    return grad.full_tensor() if hasattr(grad, "full_tensor") else grad


def two_microbatches(layer, x, dy, recipe):
    for _ in range(2):
        with te.autocast(enabled=recipe is not None, recipe=recipe):
            y = layer(x)
        (sum(y) if isinstance(y, tuple) else y).backward(dy)


@even_on_one_rank
def check_sums(name):
    size = dist.get_world_size()
    x, dy = randn(32 * size, 1, 32), randn(32 * size, 1, 32)
    layers = [partial(te.LayerNormMLP, 32, 32 * size, return_bias=b) for b in (False, True)]
    if name == "none":
        options = {"hidden_dropout": 0, "attention_dropout": 0, "output_layernorm": True}
        layers.append(partial(te.TransformerLayer, 32, 32, 4, **options))
    for make, taken_over in itertools.product(layers, (False, True)):
        whole, own = twins(make, **split(sequence_parallel=True))
        assert not any(parameter.sequence_parallel for parameter in vectors(own))
        for parameter in vectors(own):
            parameter.sequence_parallel = taken_over
        two_microbatches(whole, x, dy, RECIPES[name])
        two_microbatches(own, part(x, 0), part(dy, 0), RECIPES[name])
        for key, parameter in own.named_parameters():
            if not getattr(parameter, "tensor_model_parallel", False):
                if taken_over:
                    dist.all_reduce(parameter.grad)
                assert_near(parameter.grad, whole.get_parameter(key).grad, SUMMATION, key)


@pytest.mark.parametrize("name", ["none", "mxfp8"])
def test_norms_and_row_biases_are_summed_once(ranks, name):
    ranks.run(check_sums, name)


def under_fsdp(layer, mesh):
    fully_shard(layer, mesh=mesh["data"]).set_force_sum_reduction_for_comms(True)
    return layer


def check_sums_under_fsdp():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    group, x, dy = mesh["tensor"].get_group(), randn(8, 16), randn(8, 16)
    make = partial(te.LayerNormMLP, 16, 16)
    whole, own = twins(make, group, **split(group, sequence_parallel=True))
    under_fsdp(own, mesh).fc2_bias.sequence_parallel = True
    two_microbatches(whole, x, dy, None)
    two_microbatches(own, part(x, 0, group), part(dy, 0, group), None)
    bias_grad = whole_grad(own.fc2_bias)
    dist.all_reduce(bias_grad, group=group)
    assert_near(bias_grad, whole.fc2_bias.grad, SUMMATION)
    assert_near(whole_grad(own.layer_norm_weight), whole.layer_norm_weight.grad, SUMMATION)


def test_a_flag_on_a_parameter_that_fsdp_shards_is_seen(worlds):
    worlds["gloo4"].run(check_sums_under_fsdp)


def check_marks_under_fsdp():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    row = te.Linear(8, 8, parallel_mode="row", tp_group=mesh["tensor"].get_group(), device="cpu")
    norm = te.LayerNorm(4, sequence_parallel=True, device="cpu")
    under_fsdp(torch.nn.Sequential(norm, row), mesh)(randn(2, 4)).sum().backward()
    assert row.weight.tensor_model_parallel and row.weight.partition_dim == 1
    assert norm.weight.sequence_parallel and norm.bias.sequence_parallel


def test_parameters_keep_their_marks_through_fsdp(worlds):
    worlds["gloo4"].run(check_marks_under_fsdp)


@pytest.mark.parametrize(
    "make",
    [partial(te.LayerNorm, sequence_parallel=True), partial(te.Linear, 8, parallel_mode="row")],
)
def test_marked_layers_compile_and_copy(make):
    layer, x = copy.deepcopy(make(8, device="cpu")), torch.randn(4, 8)
    assert_same(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def trained(kind, seed):
    torch.manual_seed(seed)
    mesh = None
    if kind == "fsdp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    options = split(mesh and mesh["tensor"].get_group(), device="cpu", activation="swiglu")
    options |= {"num_gqa_groups": 4, "fuse_qkv_params": True, "qkv_weight_interleaved": False}
    with te.quantized_model_init(kind == "quantized", RECIPES["delayed"]):
        layer = te.TransformerLayer(32, 32, 8, **options).eval()
    if mesh is not None:
        under_fsdp(layer, mesh)
    adam = torch.optim.AdamW if kind == "plain" else te.optimizers.FusedAdam
    return layer, adam(layer.parameters(), 0.01)


def next_step(layer, optimizer):
    x = torch.linspace(-1, 1, 128).view(4, 1, 32)
    y = step(layer, x, x, RECIPES["delayed"])[0]
    optimizer.step()
    optimizer.zero_grad()
    return y, layer(x).detach()


def check_checkpoint(kind, folder):
    saved, loaded = trained(kind, 0), trained(kind, 1)
    next_step(*saved)
    state = dict(zip(("model", "optimizer"), get_state_dict(*saved), strict=True))
    if kind == "plain":
        dcp.async_save(state, checkpoint_id=folder).result()
    else:
        dcp.save(state, checkpoint_id=folder)
    state = dict(zip(("model", "optimizer"), get_state_dict(*loaded), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*loaded, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_same(next_step(*loaded), next_step(*saved))


@pytest.mark.parametrize("kind", ["plain", "quantized", "fsdp"])
def test_shards_their_optimizer_and_their_scales_resume(worlds, tmp_path, kind):
    worlds["gloo4" if kind == "fsdp" else "gloo2"].run(check_checkpoint, kind, tmp_path)


def column(seed):
    torch.manual_seed(seed)
    return te.Linear(8, 8, parallel_mode="column", tp_group=dist.group.WORLD, device="cpu")


def check_own_keys(folder):
    key, saved = f"rank{dist.get_rank()}", column(0)
    # Before the layer has made a state dict, so that its keys are stored without a suffix.
    plain = {name: value.detach().clone() for name, value in saved.named_parameters()}
    dcp.save({key: plain | {"_extra_state": saved.get_extra_state()}}, checkpoint_id=folder / "0")
    dcp.save({key: saved}, checkpoint_id=folder / "1")
    dcp.save({"model": saved}, checkpoint_id=folder / "2")
    dcp.save({"model": copy.deepcopy(saved.state_dict())}, checkpoint_id=folder / "3")
    for index, name in enumerate((key, key, "model", "model")):
        loaded = column(1)
        dcp.load({name: loaded}, checkpoint_id=folder / str(index))
        assert_same(loaded.weight, saved.weight)


def check_other_size(folder):
    with pytest.raises(dcp.CheckpointException, match=r"in 2 tensor-parallel .*load_sharded"):
        dcp.load({"model": column(0)}, checkpoint_id=folder)


def test_shards_load_under_any_key_but_only_on_their_size_of_group(worlds, tmp_path):
    worlds["gloo2"].run(check_own_keys, tmp_path)
    worlds["gloo4"].run(check_other_size, tmp_path / "2")
