"""Block lists: their meaning on PyTorch's back ends, their sources, and what is refused."""

import pytest
import torch
from attention_helpers import assert_accurate, random_call, random_lists, seen_by_lists
from torch.nn.attention import flex_attention as flex

from transformer_engine.common.library import NotSupportedError
from transformer_engine.pytorch.attention import BlockLists, attention, attention_backend
from transformer_engine.pytorch.attention.backends.block_table import block_table, hidden_by_table
from transformer_engine.pytorch.attention.interface import Inputs

SIZES = (1, 100, 128, 257, 400)
DOCUMENT = torch.arange(700).div(90, rounding_mode="floor")
MASK_MODS = {
    "causal": lambda b, h, i, j: i >= j,
    "documents": lambda b, h, i, j: DOCUMENT[i] == DOCUMENT[j],
    "by head and batch": lambda b, h, i, j: ((i - j).abs() < 150 * h + 9) | (j < 200 * b),
    "nothing": lambda b, h, i, j: i < 0,
}


@pytest.mark.parametrize(
    ("backend", "extras"), [("sdpa", ()), ("sdpa", ("mask",)), ("reference", ("bias", "sinks"))]
)
def test_random_calls_follow_the_formula(backend, extras):
    for seed in range(10):
        call = random_call(seed, "cpu", torch.float32, (8,), SIZES, ("blocks", *extras))
        with attention_backend(backend):
            assert_accurate(call, call.results(), f"seed {seed}")


def test_the_table_skips_what_is_out_of_range():
    x = torch.empty(2, 600, 3, 8)
    for seed in range(20):
        blocks = random_lists(seed, "cpu", 2, 3, 600, 600, hostile=True)
        table = block_table(Inputs(x, x, x, *[None] * 8, *blocks))
        hidden = hidden_by_table(table, blocks.patterns, slice(70, 333), slice(130, 600))
        assert torch.equal(hidden, ~seen_by_lists(blocks, 600, 600)[..., 70:333, 130:])


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 5), (2, 1, 3, 5), (3, 0)])
def test_a_matrix_converts(shape):
    seen = torch.rand(shape) < 0.5
    got = seen_by_lists(BlockLists.from_matrix(seen), 384, 128 * shape[-1])[..., ::128, ::128]
    assert torch.equal(got, seen.expand_as(got))


@pytest.mark.parametrize("size", [128, 48, (256, 64)], ids=str)
@pytest.mark.parametrize("name", MASK_MODS)
def test_a_block_mask_converts_exactly(name, size):
    shape = 2, 2, 520, 700
    block_mask = flex.create_block_mask(MASK_MODS[name], *shape, device="cpu", BLOCK_SIZE=size)
    blocks = BlockLists.from_block_mask(block_mask)
    expected = flex.create_mask(MASK_MODS[name], *shape, device="cpu")
    assert torch.equal(seen_by_lists(blocks, *shape[2:]), expected)
    assert blocks.patterns is None or len(blocks.patterns.unique(dim=0)) == len(blocks.patterns)


def test_a_causal_mask_has_one_pattern_and_flex_attentions_result():
    block_mask = flex.create_block_mask(MASK_MODS["causal"], None, None, 512, 512, device="cpu")
    blocks = BlockLists.from_block_mask(block_mask)
    assert blocks.counts.tolist() == [[[1, 2, 3, 4]]] and len(blocks.patterns) == 1
    q, k, v = torch.randn(3, 2, 512, 2, 16)
    expected = attention(q, k, v, causal=True)[0]
    torch.testing.assert_close(attention(q, k, v, blocks=blocks)[0], expected)


def test_mask_mod_counts_in_partial_blocks_only():
    """Also for each head, though the lists are shared, and not in blocks that are not listed."""
    one = torch.ones(1, 1, 2, dtype=torch.int32)
    partial, full = (torch.tensor([[[[i, 0, 0]] * 2]], dtype=torch.int32) for i in (2, 0))
    block_mask = flex.BlockMask.from_kv_blocks(
        one, partial, one, full, BLOCK_SIZE=64, mask_mod=lambda b, h, i, j: j % 2 == h
    )
    seen = seen_by_lists(BlockLists.from_block_mask(block_mask, heads=2), 128, 192)
    j, h = torch.arange(192), torch.arange(2)[:, None, None]
    assert torch.equal(seen, ((j < 64) | ((j >= 128) & (j % 2 == h))).expand(1, 2, 128, 192))


def test_lists_without_entries_hide_everything():
    x = torch.randn(1, 200, 1, 8)
    blocks = BlockLists(torch.zeros(1, 1, 2).int(), torch.zeros(1, 1, 2, 0).int())
    out, lse = attention(x, x, x, blocks=blocks)
    assert not out.any() and (lse == -torch.inf).all()


def test_compiled_code_gives_the_same_bits():
    call = random_call(1, "cpu", torch.float32, (8,), (300,), ("blocks",))
    eager = call.results()
    compiled = call.results(torch.compile(attention, fullgraph=True, backend="aot_eager"))
    assert all(torch.equal(eager[name], compiled[name]) for name in eager)


def lists(**changes):
    counts, indices = torch.ones(1, 1, 2, dtype=torch.int64), torch.zeros(1, 1, 2, 1).int()
    patterns = torch.zeros(1, 128, 4).int()
    return BlockLists(counts, indices, indices - 1, patterns)._replace(**changes)


@pytest.mark.parametrize(
    ("words", "blocks"),
    [
        ("must be a BlockLists", torch.ones(2, 2, dtype=torch.bool)),
        ("blocks.counts has dtype", lists(counts=torch.ones(1, 1, 2))),
        ("expected .1 or 2, 1 or 3, 2.", BlockLists.from_matrix(torch.ones(3, 2).bool())),
        ("expected .1 or 2, 1 or 3, 2.", BlockLists.from_matrix(torch.ones(2, 2, 2).bool())),
        ("blocks.counts holds 2; expected 0 to 1", lists(counts=torch.full((1, 1, 2), 2))),
        ("blocks.indices holds 2; expected 0 to 1", lists(indices=torch.full((1, 1, 2, 1), 2))),
        ("pattern_indices holds", lists(pattern_indices=torch.full((1, 1, 2, 1), -(2**40)))),
        ("blocks.pattern_indices is", lists(pattern_indices=torch.zeros(1, 1, 2, 2).int())),
        ("blocks.patterns must be a tensor", lists(patterns=None)),
        ("expected .n, 128, 4.", lists(patterns=torch.zeros(1, 128, 128).int())),
        ("the limit is", lists(patterns=torch.zeros(1).int().expand(2**20 + 1, 128, 4))),
    ],
)
def test_wrong_lists_are_named(words, blocks):
    x = torch.zeros(2, 200, 3, 8)
    with pytest.raises((TypeError, ValueError), match=words):
        attention(x, x, x, blocks=blocks)


def test_wrong_sources_are_named():
    block_mask = flex.create_block_mask(MASK_MODS["causal"], 2, None, 128, 128, device="cpu")
    with pytest.raises(ValueError, match="batch and heads"):
        BlockLists.from_block_mask(block_mask, batch=3)
    block_mask.kv_indices += 1
    with pytest.raises(ValueError, match="lists the block 1"):
        BlockLists.from_block_mask(block_mask)
    with pytest.raises(TypeError, match="must be a BlockMask"):
        BlockLists.from_block_mask(torch.ones(2, 2))
    with pytest.raises(TypeError, match="expected bool"):
        BlockLists.from_matrix(torch.ones(2, 2))


def test_what_takes_no_lists_refuses(gpu):
    x = torch.zeros(1, 256, 1, 64, device=gpu, dtype=torch.bfloat16)
    for backend in ("sdpa_cudnn", "sdpa_flash"):
        with attention_backend(backend), pytest.raises(NotSupportedError, match="no blocks"):
            attention(x, x, x, blocks=lists())
