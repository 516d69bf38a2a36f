"""Every back end, on seeded random calls, against the formula in FP64."""

import pytest
import torch
from attention_helpers import assert_accurate, random_call
from attention_support import forced

from transformer_engine.common.library import NotSupportedError
from transformer_engine.pytorch.attention import attention
from transformer_engine.pytorch.attention.backends.reference import attention as reference
from transformer_engine.pytorch.attention.backends.routes import backend_names
from transformer_engine.pytorch.attention.backends.sdpa import masked

ALL_EXTRAS = ("bias", "mask", "alibi", "softcap", "sinks", "dlse")


@pytest.fixture(params=backend_names())
def backend(request, device, monkeypatch):
    """Forces each back end in turn. On a CPU, blocks are small, so that short inputs have many."""
    monkeypatch.setitem(masked._BLOCK_QUERIES, "cpu", 16)
    monkeypatch.setitem(reference._BLOCK_SCORES, "cpu", 1)
    with forced(request.param):
        yield request.param


def accepted_calls(device, dtype, count, extras=()):
    """The first calls that the forced back end takes, with its results.

    Each refusal on the way is asserted too, by `forced`.
    """
    on_cpu = device.type == "cpu"
    widths = (4, 8, 20) if on_cpu else (64, 96, 128, 160)
    sizes = (1, 2, 17, 40, 90) if on_cpu else (1, 64, 100, 128, 256, 333)
    taken = seed = refused = 0
    # The choosiest back end takes one call in 20, and those of a CPU take all.
    while taken < count and refused < (3 if on_cpu else 120):
        seed += 1
        call = random_call(seed, device, dtype, widths, sizes, extras)
        try:
            results = call.results()
        except NotSupportedError:
            refused += 1
            continue
        yield seed, call, results
        taken, refused = taken + 1, 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_layouts_masks_and_lengths(backend, device, dtype):
    for seed, call, results in accepted_calls(device, dtype, 40):
        assert results["out"].dtype == dtype and results["lse"].dtype == torch.float32
        assert_accurate(call, results, f"seed {seed}")


@pytest.mark.parametrize(
    "extras", [("mask",), ("sinks",), ("dlse",), ("dlse", "sinks")], ids="+".join
)
def test_extras_that_fast_back_ends_have(backend, device, extras):
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    for seed, call, results in accepted_calls(device, dtype, 15, extras):
        assert_accurate(call, results, f"seed {seed}")


@pytest.mark.filterwarnings("ignore:.*slow reference")
@pytest.mark.parametrize("extras", [("bias",), ("alibi", "softcap"), ALL_EXTRAS], ids="+".join)
def test_the_other_extras_find_a_back_end(device, extras, monkeypatch):
    monkeypatch.setitem(reference._BLOCK_SCORES, device.type, 1)
    for seed in range(15):
        call = random_call(seed, device, torch.float64, (4, 8), (1, 17, 40), extras)
        assert_accurate(call, call.results(), f"seed {seed}")


def test_three_runs_give_the_same_bits(backend, device, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    for seed, call, first in accepted_calls(device, torch.bfloat16, 8):
        for again in (call.results(), call.results()):
            assert all(torch.equal(first[name], again[name]) for name in first), seed


def test_dropout_drops_the_same_scores_in_both_passes(backend, device):
    """With the identity for v, the output shows which scores were kept."""
    q, k = (torch.randn(2, 64, 3, 64, device=device).half().requires_grad_() for _ in "qk")
    v = torch.eye(64, device=device).half()[None, :, None].repeat(2, 1, 3, 1).requires_grad_()
    try:
        out, _ = attention(q, k, v, dropout=0.25, scale=0.05)
    except NotSupportedError:
        return  # as the table says
    kept = out != 0
    assert abs(kept.float().mean() - 0.75) < 0.015  # five standard deviations
    for axis in range(4):
        agree = (kept.narrow(axis, 0, 1) == kept.narrow(axis, 1, 1)).float().mean()
        assert agree < 0.75  # independent draws agree in 62.5%
    assert not torch.equal(attention(q, k, v, dropout=0.25, scale=0.05)[0] != 0, kept)

    weights = (torch.einsum("bihd,bjhd->bihj", q.double(), k.double()) * 0.05).softmax(-1)
    expected = torch.einsum("bihj,bjhd->bihd", weights * kept / 0.75, v.double())
    dout = torch.randn_like(out)
    got = (out, *torch.autograd.grad(out, (q, k, v), dout))
    exact = (expected, *torch.autograd.grad(expected, (q, k, v), dout.double()))
    for ours, theirs in zip(got, exact, strict=True):
        assert (ours - theirs).norm() < 2 * torch.finfo(torch.float16).eps * theirs.norm()
