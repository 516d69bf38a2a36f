"""Attention for generation: paged caches on every device, and the decoding kernels on a GPU."""

import random

import pytest
import torch
from attention_helpers import by_formula, random_call
from attention_support import forced, poison_new_memory
from helpers import peak_bytes
from torch.testing import assert_close

import transformer_engine.pytorch as te
from transformer_engine.common.library import NotSupportedError
from transformer_engine.pytorch.attention import (
    TopKBlocks,
    attention,
    attention_backend,
    flash_attn_with_kvcache,
    last_attention_backend,
)
from transformer_engine.pytorch.attention.backends.first_use import compare_attention, small_problem
from transformer_engine.pytorch.attention.backends.native import decode
from transformer_engine.pytorch.attention.backends.sdpa import masked
from transformer_engine.pytorch.attention.interface import Problem

DTYPES = (torch.float16, torch.bfloat16)
CAUSAL = {"causal": True, "bottom_right": True}


def cached_call(device, dtype, lengths, queries=1, heads=(8, 2), widths=(64, 64), gain=1.0):
    """q, k and v with NaN past each length, and the options that go with them."""
    batch, room = len(lengths), max(*lengths, 1)
    q = torch.randn(batch, queries, heads[0], widths[0], device=device, dtype=dtype) * gain
    lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
    unused = (torch.arange(room, device=device) >= lengths[:, None])[..., None, None]
    k, v = (torch.randn(batch, room, heads[1], n, device=device, dtype=dtype) for n in widths)
    tensors = [q, k.masked_fill_(unused, torch.nan), v.masked_fill_(unused, torch.nan)]
    return tensors, {"lengths_kv": lengths, **CAUSAL}


def in_pages(k, v, lengths, size):
    """Shuffled pages and their table, whose entries past a sequence's end are -1."""
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % size)) for x in (k, v))
    order = torch.randperm(k.shape[0] * k.shape[1] // size, device=k.device)
    table = order.argsort().view(len(k), -1).int()
    table[torch.arange(table.shape[1], device=k.device) * size >= lengths[:, None]] = -1
    return *(x.reshape(-1, size, *x.shape[2:])[order] for x in (k, v)), table


def assert_exact_enough(got, tensors, options, note=""):
    """Rounding the weights and the output to 16 bits gives about half an epsilon."""
    out, lse = by_formula(*(x.double() for x in tensors), **options)
    assert (got[0] - out).norm() <= torch.finfo(got[0].dtype).eps * out.norm(), note
    assert_close(got[1].double(), lse, rtol=1e-5, atol=1e-4, msg=lambda text: f"{text} {note}")


@pytest.fixture
def kernels(gpu, monkeypatch):
    """Forces the decoding kernels, and makes their outputs and workspace start as NaN."""
    poison_new_memory(monkeypatch)
    torch.use_deterministic_algorithms(True, warn_only=True)
    with forced("decode"), torch.no_grad():
        yield gpu
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("size", [1, 5, 16])
def test_pages_give_the_plain_result_and_its_gradients(device, size):
    (q, k, v), options = cached_call(device, torch.float32, [13, 0, 32], queries=2)
    expected = attention(q.requires_grad_(), k, v, **options)[0]
    k, v, table = in_pages(k, v, options["lengths_kv"], size)
    got = attention(q, k, v, page_table=table, **options)[0]
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(out.square().sum(), q) for out in (got, expected)))


@pytest.mark.parametrize("size", [16, 512])
@pytest.mark.parametrize("given", [False, True])
def test_pages_take_blocks_as_a_plain_cache_does(device, size, given):
    torch.manual_seed(0)
    (q, k, v), options = cached_call(device, torch.float32, [512, 450], 128, (2, 1), (8, 8))
    blocks = TopKBlocks(2).select(q, k, **options) if given else TopKBlocks(2)
    dense, sparse = (attention(q, k, v, blocks=each, **options)[0] for each in (None, blocks))
    k, v, table = in_pages(k, v, options["lengths_kv"], size)
    assert_close(attention(q, k, v, page_table=table, blocks=blocks, **options)[0], sparse)
    assert (sparse - dense).norm() > 0.1 * dense.norm()


def test_pages_under_the_compiler(device):
    (q, k, v), options = cached_call(device, torch.bfloat16, [13, 40])
    k, v, options["page_table"] = in_pages(k, v, options["lengths_kv"], 8)
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    assert_close(compiled(q, k, v, **options), attention(q, k, v, **options), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("page_table needs lengths_kv", {"lengths_kv": None}),
        (r"page_table is \[2\]", {"page_table": torch.tensor([0, 1])}),
        ("page_table has dtype", {"page_table": torch.zeros(2, 2)}),
        ("page table .* holds 4", {"page_table": torch.tensor([[0, 9], [1, 4]])}),
        ("has the length 17", {"lengths_kv": torch.tensor([1, 17])}),
        ("not empty", dict.fromkeys("kv", torch.zeros(0, 8, 2, 8))),
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_a_bad_paged_call_is_named(message, change, training):
    pages = torch.zeros(4, 8, 2, 8)
    arguments = {"q": torch.zeros(2, 1, 2, 8, requires_grad=training), "k": pages, "v": pages}
    arguments |= {"lengths_kv": torch.tensor([3, 9]), "page_table": torch.tensor([[0, 1], [2, 3]])}
    with pytest.raises((TypeError, ValueError), match=message):
        attention(**arguments | change)


def test_the_check_on_first_use_keeps_the_queries_the_mask_and_the_pages(device):
    sizes = 7, 24, 3, 2, 5000, 64, 64
    kind = {"padded": True, "paged": True, "extras": ("mask",)}
    twin = small_problem(Problem(device, torch.bfloat16, *sizes, 0.1, **kind))
    assert (twin.max_q, twin.heads // twin.kv_heads) == (2, 8)
    findings = list(compare_attention(decode if device.type == "cuda" else masked, twin))
    assert findings and all(finding.passed for finding in findings)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("extras", [(), ("mask",)], ids=str)
def test_any_layout_mask_and_raggedness(kernels, dtype, extras):
    for seed in range(40):
        call = random_call(seed, kernels, dtype, (8, 64, 104, 128, 256), (1, 3, 70, 600), extras)
        tensors = list(call.tensors.values())
        assert_exact_enough(attention(*tensors, **call.options), tensors, call.options, seed)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_long_caches_plain_and_paged_with_the_same_bits(kernels, dtype):
    for seed in range(25):
        draw = random.Random(seed)
        lengths = [draw.choice([0, 1, 17, 640, draw.randint(1, 9000)]) for _ in range(seed % 3 + 1)]
        heads = draw.choice([(1, 1), (9, 3), (16, 2), (40, 1)])
        widths = draw.choice([(64, 64), (128, 128), (192, 128), (40, 72), (256, 256)])
        queries, gain = draw.choice([1, 1, 4, 16]), draw.choice([1.0, 6.0])
        tensors, options = cached_call(
            kernels, dtype, [*lengths, 4800], queries, heads, widths, gain
        )
        options["window"] = draw.choice([-1, -1, 100, 3000]), 0
        first = attention(*tensors, **options)
        assert_exact_enough(first, tensors, options, seed)
        for _ in range(2):
            assert_close(attention(*tensors, **options), first, rtol=0, atol=0)
        k, v, table = in_pages(*tensors[1:], options["lengths_kv"], draw.choice([1, 7, 16, 256]))
        paged = attention(tensors[0], k, v, page_table=table, **options)
        assert_exact_enough(paged, tensors, options, seed)


def test_packed_queries_read_pages(kernels):
    (q, k, v), options = cached_call(kernels, torch.bfloat16, [700, 33, 129], queries=3)
    counts = torch.tensor([3, 1, 2], device=kernels)
    real = torch.arange(3, device=kernels) < counts[:, None]
    expected = attention(q, k, v, lengths_q=counts, **options)[0][real]
    k, v, table = in_pages(k, v, options["lengths_kv"], 16)
    sums = [torch.nn.functional.pad(n.cumsum(0), (1, 0)) for n in (counts, options["lengths_kv"])]
    got = te.attention.flash_attn_varlen_func(
        q[real], k, v, *sums, 3, 700, causal=True, block_table=table
    )
    assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("room", [64, 9000], ids=["one split", "several"])
def test_a_malformed_length_or_page_gives_nan_in_its_sequence(kernels, room):
    (q, k, v), options = cached_call(kernels, torch.bfloat16, [room] * 5)
    k, v, table = in_pages(k, v, options["lengths_kv"], 8)
    expected = attention(q, k, v, page_table=table, **options)
    table[0, 3], table[1, -1] = -(2**31), len(k)
    options["lengths_kv"][2], options["lengths_kv"][3] = -1, room + 1
    for got, before in zip(attention(q, k, v, page_table=table, **options), expected, strict=True):
        assert got[:4].isnan().all() and torch.equal(got[4], before[4])


def test_unused_slots_under_a_mask_may_hold_nan(kernels):
    for widths in ((64, 64), (128, 128), (256, 256)):
        tensors, options = cached_call(kernels, torch.bfloat16, [700, 33, 0], 5, widths=widths)
        unused = torch.arange(700, device=kernels) >= options["lengths_kv"][:, None]
        got = attention(*tensors, mask=unused[:, None, None])
        assert_exact_enough(got, tensors, {"lengths_kv": options["lengths_kv"]})


def test_a_captured_step_follows_its_lengths_and_copies_no_page(gpu):
    tensors, options = cached_call(gpu, torch.bfloat16, [4096, 4096])
    lengths = options["lengths_kv"]
    k, v, table = in_pages(*tensors[1:], lengths, 16)

    def step():
        cache = {"cache_seqlens": lengths, "block_table": table, "return_softmax_lse": True}
        return flash_attn_with_kvcache(tensors[0], k, v, causal=True, **cache)

    step()
    assert peak_bytes(step) < k.nbytes / 2
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = step()
    for values in ([4096, 1], [70, 3000]):
        lengths.copy_(torch.tensor(values))
        graph.replay()
        assert_exact_enough(got, tensors, options)


def test_generation_takes_these_kernels_and_training_does_not(gpu):
    (q, k, v), _ = cached_call(gpu, torch.bfloat16, [300], queries=17)
    attention(q[:, :16], k, v)
    assert last_attention_backend().name == "decode"
    attention(q, k, v)
    assert "more than 16 queries" in last_attention_backend().refusals["decode"]
    attention(q[:, :1].requires_grad_(), k, v)
    assert last_attention_backend().refusals["decode"] == "it has no backward pass"

    cache = te.InferenceParams(1, 300)
    cache.pre_step({0: 1})
    layer = te.DotProductAttention(8, 64, num_gqa_groups=2, qkv_format="bshd").eval()
    layer(q[:, :1], k[:, :1], v[:, :1], inference_params=cache)
    assert last_attention_backend().name == "decode"

    wide = torch.zeros(1, 1, 1, 264, device=gpu, dtype=torch.bfloat16)
    with attention_backend("decode"), pytest.raises(NotSupportedError, match="264 is above"):
        attention(wide, wide, wide)
