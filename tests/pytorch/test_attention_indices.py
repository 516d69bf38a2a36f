"""Malformed indices that the host cannot read give NaN, and well-formed ones change nothing."""

import contextlib

import pytest
import torch
from attention_helpers import Call, random_call, random_lists
from attention_support import forced
from torch.testing import assert_close

import transformer_engine.pytorch as te
from transformer_engine.common.library import NotSupportedError
from transformer_engine.pytorch.attention import attention, flash, flash_attn_with_kvcache
from transformer_engine.pytorch.attention.backends import index_checks, pages
from transformer_engine.pytorch.attention.backends.native import decode
from transformer_engine.pytorch.attention.backends.routes import backend_names

pytestmark = pytest.mark.filterwarnings("ignore:.*slow reference")
CAUSAL = {"causal": True, "bottom_right": True}
MALFORMED_SUMS = {
    "fall": [0, 90, 30, 128],
    "negative": [-70, 10, 20, 128],
    "past the end": [0, 64, 100, 129],
    "huge": [0, 64, 2**31 - 1, -(2**31)],
    "lengths": [10, 20, 30, 68],
}


@pytest.fixture(params=["core", "pytorch"])
def unread(request, device, monkeypatch):
    """A device whose values the host does not read, with each of the two checks there."""
    monkeypatch.setattr(index_checks, "_can_read", lambda x: False)
    monkeypatch.setattr(flash, "check_range", lambda *arguments: None)
    if request.param == "pytorch" or device.type == "cpu":
        monkeypatch.setattr(index_checks, "uses_core", lambda _: request.param == "core")
    return device


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def call_of(device, *rows, **options):
    q, k, v, dout = (torch.randn(*rows, n, 64, device=device).bfloat16() for n in (2, 1, 1, 2))
    return Call({"q": q, "k": k, "v": v}, CAUSAL | options, dout)


def every_result(call):
    """The results of every back end and quantization that takes the call, in training and not."""
    kinds = [(name, "none") for name in backend_names()]
    kinds += [("sm90", "fp8"), ("sm120", "nvfp4_qk_pv"), ("reference", "fp8")]
    for name, quantization in kinds:
        own = call._replace(options=call.options | {"quantization": quantization})
        with forced(name), contextlib.suppress(NotSupportedError):
            out, lse = attention(**own.tensors, **own.options)
            results = {"out": out, "lse": lse}
            with contextlib.suppress(NotSupportedError):
                results |= {f"training's {n}": x for n, x in own.results().items()}
            yield from ((f"{n} on {name}, {quantization}", x) for n, x in results.items())


def assert_nan_in_the_second_sequence_alone(call):
    for what, x in list(every_result(call)):
        assert x[1].isnan().all() and not x[0].isnan().any(), what


@pytest.mark.parametrize("kind", MALFORMED_SUMS)
def test_malformed_running_sums(unread, kind):
    good, bad = ints([0, 40, 40, 128], unread), ints(MALFORMED_SUMS[kind], unread)
    for of_q, of_kv in ((bad, bad), (good, bad), (bad, good)):
        call = call_of(unread, 128, cu_seqlens_q=of_q, cu_seqlens_kv=of_kv)
        for what, x in list(every_result(call)):
            assert x.isnan().all(), what


@pytest.mark.parametrize(
    "options", [{"max_seqlen_q": 16}, {"max_seqlen_q": 0}, {"lengths_kv": [41, 0, 9]}], ids=str
)
def test_a_packed_sequence_above_its_bound(unread, options):
    options = {n: ints(x, unread) if isinstance(x, list) else x for n, x in options.items()}
    sums = ints([0, 40, 40, 128], unread)
    call = call_of(unread, 128, cu_seqlens_q=sums, cu_seqlens_kv=sums, **options)
    for what, x in list(every_result(call)):
        assert x.isnan().all(), what


@pytest.mark.parametrize("length", [-1, 71, 2**31 - 1])
@pytest.mark.parametrize("side", ["lengths_q", "lengths_kv"])
def test_a_malformed_length(unread, side, length):
    assert_nan_in_the_second_sequence_alone(
        call_of(unread, 2, 70, **{side: ints([33, length], unread)})
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [("counts", -1), ("counts", 3), ("indices", -1), ("indices", 2), ("pattern_indices", 0)],
)
def test_a_malformed_block_list(unread, name, value):
    indices = ints([0, 99], unread).repeat(2, 2, 2, 1)  # the second entry does not count
    counts, patterns = torch.ones_like(indices[..., 0]), indices.new_empty(0, 128, 4)
    blocks = te.attention.BlockLists(counts, indices, torch.full_like(indices, -1), patterns)
    getattr(blocks, name).view(2, 4, -1)[1, 3, 0] = value
    assert_nan_in_the_second_sequence_alone(call_of(unread, 2, 130, blocks=blocks))


@pytest.mark.parametrize("page", [-1, 6])
@pytest.mark.parametrize("packed", [False, True])
def test_a_missing_page(unread, page, packed):
    q, k = (torch.randn(*shape, 2, 64, device=unread).bfloat16() for shape in ((2, 1), (6, 16)))
    options = {"page_table": ints([[3, 1, -1], [0, 2, page]], unread)}
    if packed:
        options |= {
            "cu_seqlens_q": ints([0, 1, 2], unread),
            "cu_seqlens_kv": ints([0, 32, 65], unread),
        }
    else:
        options["lengths_kv"] = ints([32, 33], unread)
    q = q[:, 0] if packed else q
    for training in (False, True):
        out = attention(q.requires_grad_(training), k, k, **options)[0]
        assert out[1].isnan().all() and (packed or out[0].isfinite().all())
    assert torch.autograd.grad(out.sum(), q)[0][1].isnan().all()


def test_well_formed_indices_change_no_bit(unread, monkeypatch):
    for seed in range(24):
        extras = ("blocks",) * (seed % 4 == 0)
        call = random_call(seed, unread, torch.bfloat16, (64,), (1, 17, 130), extras)
        call.options["deterministic"] = True
        checked = call.results()
        with monkeypatch.context() as patch:
            patch.setattr(index_checks.indices, "check_indices", lambda *_: None)
            patch.setattr(index_checks.native_attention, "check_indices", lambda *_: None)
            assert_close(checked, call.results(), rtol=0, atol=0)


def test_the_check_finds_what_the_host_would_raise_for(unread):
    for seed in range(12):
        blocks = random_lists(seed, "cpu", 1, 2, 130, 130, hostile=seed % 2)
        call = call_of(unread, 1, 130, blocks=blocks.to(unread))
        inputs = index_checks.Inputs(*call.tensors.values(), *[None] * 8, *blocks)
        is_nan = attention(**call.tensors, **call.options)[0].isnan().any()
        with pytest.raises(ValueError, match="blocks") if is_nan else contextlib.nullcontext():
            index_checks.check_entries(inputs, 130)


def test_compiled_code_checks_too(unread):
    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    for sums, is_nan in (([0, 40, 128], False), ([0, 129, 128], True)):
        call = call_of(
            unread, 128, cu_seqlens_q=ints(sums, unread), cu_seqlens_kv=ints(sums, unread)
        )
        assert all((x.isnan() == is_nan).all() for x in call.results(compiled).values())


def test_a_captured_graph_checks_each_replay(gpu):
    sums = ints([0, 40, 128], gpu)
    call = call_of(gpu, 128, cu_seqlens_q=sums, cu_seqlens_kv=sums)
    call.results()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = call.results()
    for edge, is_nan in ((129, True), (77, False)):
        sums[1] = edge
        graph.replay()
        assert all((x.isnan() == is_nan).all() for x in replayed.values())


@pytest.mark.parametrize(
    ("options", "still_writes"),
    [
        ({"cache_seqlens": [3, -1]}, False),
        ({"cache_seqlens": [3, 7]}, False),
        ({"cache_seqlens": [3, 2**31 - 1]}, False),
        ({"cache_batch_idx": [0, -1]}, False),
        ({"cache_batch_idx": [0, 3]}, False),
        ({"block_table": [[0, -1], [-3, 1]]}, False),
        ({"block_table": [[0, -1], [3, 1]], "cache_leftpad": [0, 1]}, False),
        ({"cache_leftpad": [0, -1]}, True),
        ({"cache_leftpad": [0, 7]}, True),
    ],
    ids=str,
)
def test_a_malformed_cache_step_gives_nan_and_overwrites_nothing(unread, options, still_writes):
    q, k, v = torch.randn(3, 2, 2, 2, 64, device=unread).bfloat16()
    caches = torch.randn(2, 3, 8, 2, 64, device=unread).bfloat16()
    expected = caches.clone()
    expected[:, 0, 3:5] = torch.stack([k[0], v[0]])
    if still_writes:
        expected[:, 1, 4:6] = torch.stack([k[1], v[1]])
    options = {n: ints(x, unread) for n, x in ({"cache_seqlens": [3, 4]} | options).items()}
    out = flash_attn_with_kvcache(q, *caches, k, v, causal=True, **options)
    assert out[1].isnan().all() and torch.equal(caches, expected)
    assert_close(out[:1], attention(q[:1], *expected[:, :1, :5], **CAUSAL)[0], rtol=0.02, atol=0.02)


def test_a_position_past_the_rotary_tables_gives_nan(unread):
    x, cache = (torch.randn(2, n, 2, 64, device=unread).bfloat16() for n in (1, 8))
    table, lengths = torch.rand(5, 32, device=unread), ints([4, 5], unread)
    out = flash_attn_with_kvcache(x, cache, cache.clone(), x, x, table, table, lengths)
    assert out[0].isfinite().all() and out[1].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_core_appends_what_pytorch_does(device, dtype):
    for seed in range(20):
        new = [torch.randn(5, 3, 3, n, device=device).to(dtype).transpose(1, 2) for n in (20, 7)]
        caches = [
            torch.randn(4, 12, 3, n, device=device).to(dtype).transpose(0, 1) for n in (20, 7)
        ]
        table = (torch.randperm(15, device=device).int() - 2).view(3, 5).T if seed % 2 else None
        lengths = torch.randint(-1, 11 if seed % 2 else 4, (10,), device=device).int()[::2]
        lengths = -lengths.abs() - 1 if seed < 2 else lengths
        twins = [x.clone() for x in caches]
        got = decode.append(caches, new, lengths, table), caches
        assert_close(got, (pages.append(twins, new, lengths, table), twins), rtol=0, atol=0)


def without_reading(function):
    """Compiled code reads no values, on a CPU either."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("cp_size", [1, 2])
def test_rotary_embeddings_under_malformed_running_sums(device, cp_size):
    t = torch.randn(128 // cp_size, 2, 8, device=device)
    freqs = torch.rand(300, 1, 1, 8, device=device)

    def turn(sums):
        return te.attention.apply_rotary_pos_emb(t, freqs, "thd", cu_seqlens=sums, cp_size=cp_size)

    unread = without_reading(turn) if device.type == "cpu" else turn
    assert unread(ints([0, 40, 40, 100], device)).isfinite().all()
    for sums in [*MALFORMED_SUMS.values(), *[[0, 42, 44, 100]] * (cp_size > 1)]:
        assert unread(ints(sums, device)).isnan().all(), sums
        with pytest.raises(ValueError, match="cu_seqlens"):
            turn(ints(sums, "cpu"))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_malformed_row_map(device, weighted):
    x = torch.randn(5, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
    probs = torch.rand(3, 2, device=device) if weighted else None
    unread = without_reading(te.moe_unpermute) if device.type == "cpu" else te.moe_unpermute
    for last in (-1, 2, 5, -2, 0):
        row_id_map, is_malformed = ints([[0, 4], [-1, -1], [1, last]], device), last in (5, -2, 0)
        y = unread(x, row_id_map, probs)
        for result in (y, *torch.autograd.grad(y.sum(), x)):
            assert (result.isnan() == is_malformed).all(), last
        on_cpu = x.cpu(), row_id_map.cpu(), probs if probs is None else probs.cpu()
        with (
            pytest.raises(ValueError, match="row_id_map")
            if is_malformed
            else contextlib.nullcontext()
        ):
            assert_close(y.cpu(), te.moe_unpermute(*on_cpu))


def test_malformed_split_sizes_and_orders(device):
    x, probs = (torch.randn(s, device=device, requires_grad=True) for s in ((6, 8), (6,)))
    sort = te.moe_sort_chunks_by_index_with_probs
    unread = without_reading(sort) if device.type == "cpu" else sort
    for sizes, order, is_malformed in (
        ([1, 0, 5], [2, 0, 1], False),
        ([1, 0, 4], [2, 0, 1], True),
        ([1, 1, 5], [2, 0, 1], True),
        ([1, -1, 6], [2, 0, 1], True),
        ([0, 0, 7], [2, 0, 1], True),
        ([1, 0, 5], [2, 0, 0], True),
        ([1, 0, 5], [3, 0, 1], True),
    ):
        y, moved = unread(x, probs, ints(sizes, device), ints(order, device))
        for result in (y, moved, *torch.autograd.grad(y.sum() + moved.sum(), x)):
            assert (result.isnan() == is_malformed).all(), (sizes, order)


def test_lengths_in_the_place_of_a_padded_batchs_running_sums(unread):
    x, lengths = torch.randn(2, 9, 2, 64, device=unread).bfloat16(), ints([3, 5, 7], unread)
    layer = te.DotProductAttention(2, 64, qkv_format="bshd", attn_mask_type="padding")
    assert layer(x, x, x, cu_seqlens_q=lengths, cu_seqlens_kv=lengths).isnan().all()
