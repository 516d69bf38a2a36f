"""Weights that are held only in low precision, and the masters that keep them current."""

import copy
import datetime
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from helpers import FIVE_RECIPES, assert_same, each_of_five, each_steady_recipe, train_step

import transformer_engine.pytorch as te
from transformer_engine.pytorch.optimizers import FusedAdam, FusedSGD
from transformer_engine.pytorch.tensor.utils import cast_master_weights_to_fp8, replace_raw_data


@pytest.fixture(params=FIVE_RECIPES)
def weight_on(request):
    def make(device, shape=(37, 100)):
        return packed_layer(FIVE_RECIPES[request.param], device, shape).weight

    return make


def packed_layer(recipe, device, shape=(37, 100), packed=True):
    with te.quantized_model_init(packed, recipe, preserve_high_precision_init_val=True):
        return te.Linear(shape[1], shape[0], params_dtype=torch.bfloat16, device=device)


def stored(weight):
    return weight._held()


def cast_like(weight, values):
    return stored(copy.deepcopy(weight).quantize_(values))


@pytest.mark.parametrize("master_weights", [False, True])
def test_adam_keeps_a_quantized_weight_current(device, weight_on, master_weights):
    weight = weight_on(device)
    twin = torch.nn.Parameter(weight.get_high_precision_init_val().to(device, torch.float32))
    addresses = [tensor.data_ptr() for tensor in stored(weight).values()]
    ours, theirs = FusedAdam([weight], master_weights=master_weights), FusedAdam([twin])
    for _ in range(3):
        weight.grad = torch.randn_like(twin).bfloat16()
        twin.grad = weight.grad.float()
        before = copy.deepcopy(weight)
        ours.step()
        theirs.step()
    assert_same(ours.state[weight]["master_param"], twin)
    assert_same(stored(weight), cast_like(before, twin))
    assert addresses == [tensor.data_ptr() for tensor in stored(weight).values()]


def test_loaded_weights_win_over_the_preserved_initial_value(device, weight_on):
    weight, loaded = weight_on(device), weight_on(device)
    with torch.no_grad():
        weight.copy_(loaded)
    master = FusedAdam([weight]).get_unscaled_state(weight, "master_param")
    assert_same(master, loaded.dequantize(dtype=torch.float32))


@each_of_five
def test_a_resumed_run_is_bit_equal(device, recipe):
    def start():
        layer = packed_layer(recipe, device)
        return layer, FusedAdam(layer.parameters(), master_weights=True)

    def train(layer, optimizer):
        for x in batches:
            results = train_step(layer, x, recipe)
            optimizer.step()
        return results, stored(layer.weight), optimizer.state_dict()["state"]

    batches = torch.randn(3, 20, 100, device=device).bfloat16()
    first, second, file = start(), start(), io.BytesIO()
    train(*first)
    torch.save([each.state_dict() for each in first], file)
    file.seek(0)
    for each, state in zip(second, torch.load(file, weights_only=True), strict=True):
        each.load_state_dict(state)
    assert_same(train(*second), train(*first))


@each_steady_recipe
def test_cast_masters_multiply_like_unquantized_weights(device, recipe):
    packed, wide = packed_layer(recipe, device), packed_layer(recipe, device, packed=False)
    master, x = torch.randn(37, 100, device=device), torch.randn(20, 100, device=device).bfloat16()
    cast_master_weights_to_fp8([packed.weight], [master], [0], None)
    wide.weight.data.copy_(master)
    assert_same(train_step(packed, x, recipe), train_step(wide, x, recipe))


def test_sgd_refuses_a_quantized_weight(weight_on):
    with pytest.raises(TypeError, match="cast_master_weights_to_fp8"):
        FusedSGD([weight_on("cpu")], lr=1)


def test_a_whole_master_may_be_flat(device, weight_on):
    weights = [weight_on(device), weight_on(device)]
    masters = [torch.randn(weight.shape, device=device) * 0.01 for weight in weights]
    expected = [cast_like(w, m.bfloat16()) for w, m in zip(weights, masters, strict=True)]
    cast_master_weights_to_fp8(weights, [masters[0], masters[1].view(-1)], [0, 0], None)
    assert_same([stored(weight) for weight in weights], expected)


def on_ranks(count, function):
    """function(rank, group) in a thread for each rank, over the loopback interface."""
    store, timeout = dist.HashStore(), datetime.timedelta(seconds=20)

    def run(rank):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timeout
        return function(rank, dist.ProcessGroupGloo(store, rank, count, options))

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_shards_give_the_bytes_of_the_whole(weight_on):
    weight, master = weight_on("cpu"), torch.randn(3700) * 0.01
    master[:9] = -0.0
    shards = [  # for each rank: uneven shards, one owner, replicas
        ([master[1001:], None, master], [1001, None, 0]),
        ([None, master, master], [None, 0, 0]),
        ([master[:1001], master[:0], master], [0, 0, 0]),
    ]
    weights = [[copy.deepcopy(weight) for _ in range(3)] for _ in shards]
    expected = cast_like(weight, master.view(37, 100).bfloat16())

    def cast(rank, group):
        cast_master_weights_to_fp8(weights[rank], *shards[rank], group)
        with pytest.raises(ValueError, match="must cover the weight's 3700 values once"):
            cast_master_weights_to_fp8([weight], [master[:2000]], [rank * 850], group)

    on_ranks(3, cast)
    assert_same([stored(w) for rank in weights for w in rank], [expected] * 9)


@pytest.mark.parametrize(
    ("masters", "offsets", "message"),
    [
        ([torch.ones(100)], [0], "must cover"),
        ([torch.ones(3700)], [1], "must cover"),
        ([None], [None], "must cover"),
        ([torch.ones(100, 37)], [0], "has shape"),
        ([torch.ones(3700)], [-1], r"start_offsets\[0\]"),
        ([], [0], "equally long"),
    ],
)
def test_masters_that_do_not_fit_are_refused(masters, offsets, message):
    weight = packed_layer(FIVE_RECIPES["mxfp8"], "cpu").weight
    with pytest.raises(ValueError, match=message):
        cast_master_weights_to_fp8([weight], masters, offsets, None)


def test_raw_data_moves_into_a_buffer(device, weight_on):
    weight = weight_on(device, (128, 128))
    values, size = weight.dequantize(), weight._rowwise_data.numel()
    buffer = torch.zeros(size + 256, dtype=torch.uint8, device=device)
    replace_raw_data(weight, buffer[256:])
    assert_same(weight.dequantize(), values)
    weight.quantize_(-values)
    assert_same(buffer[256:], cast_like(weight, -values)["_rowwise_data"].view(-1))
    with pytest.raises(ValueError, match="new_raw_data has"):
        replace_raw_data(weight, buffer)
    with pytest.raises(ValueError, match="multiple of 16"):
        replace_raw_data(weight, buffer[1 : size + 1])
