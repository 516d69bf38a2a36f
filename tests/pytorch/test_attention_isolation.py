"""What a token's result must not depend on: other sequences, padding, and later tokens."""

import contextlib

import pytest
import torch
from attention_helpers import Call
from attention_support import forced
from torch.testing import assert_close

from transformer_engine.common.library import NotSupportedError
from transformer_engine.pytorch.attention import TopKBlocks, attention
from transformer_engine.pytorch.attention.backends.routes import backend_names

pytestmark = pytest.mark.filterwarnings("ignore:.*slow reference")
KINDS = [(name, "none") for name in backend_names()]
KINDS += [
    ("sm90", "fp8"),
    ("sm120", "nvfp4_qk_pv"),
    ("reference", "fp8"),
    ("reference", "nvfp4_qk_pv"),
]


def call_of(device, *rows, **options):
    q, k, v, dout = (torch.randn(*rows, n, 64, device=device).bfloat16() for n in (4, 2, 2, 4))
    dlse = torch.randn(q.shape[:-1], device=device).mT
    return Call({"q": q, "k": k, "v": v}, options, dout, dlse)


def results_of(call):
    """With the log-sum-exp's rows first. A back end without gradients gives none."""
    out, lse = attention(**call.tensors, **call.options)
    results = {"out": out, "lse": lse}
    with contextlib.suppress(NotSupportedError):
        results = call.results()
    return results | {"lse": results["lse"].mT}


def assert_same(got, expected, backend):
    """PyTorch's flash kernel adds up gradients with atomics, and in two passes for a dlse."""
    for name, x in expected.items():
        noise = 0.05 if backend == "sdpa_flash" and name in "qkv" else 0
        assert_close(got[name], x, rtol=noise, atol=noise, msg=lambda text, n=name: f"{n}: {text}")


@pytest.mark.parametrize(("backend", "quantization"), KINDS)
def test_one_value_reaches_no_other_packed_sequence(device, backend, quantization):
    sums = torch.tensor([0, 45, 70, 150], dtype=torch.int32, device=device)
    options = {"cu_seqlens_q": sums, "cu_seqlens_kv": sums, "causal": True}
    options |= {"quantization": quantization, "deterministic": backend != "sdpa_flash"}
    call, others = call_of(device, 150, **options), [*range(45), *range(70, 150)]
    with forced(backend), contextlib.suppress(NotSupportedError):
        before = {name: x[others] for name, x in results_of(call).items()}
        sources = call.tensors | {"dout": call.dout, "dlse": call.dlse.mT[..., None]}
        for name, x in sources.items():
            for value in (torch.nan, torch.inf, 1e4):
                kept, x[50, 0, 0] = x[50, 0, 0].clone(), value
                after = results_of(call)
                x[50, 0, 0] = kept
                assert_same({n: y[others] for n, y in after.items()}, before, backend)
                if value != value:  # it is not lost either
                    shown = ["out"] * (name in "qkv") + ["q", "k"] * ("q" in after)
                    assert not any(after[n][50, 0].isfinite().all() for n in shown), name


@pytest.mark.parametrize("backend", ["decode", "sdpa", "reference"])
@pytest.mark.parametrize("length", [9, 150])
def test_padding_under_a_mask_may_hold_nan(device, backend, length):
    padding = torch.rand(2, length, device=device) < 0.4
    mask = padding[:, None, None] | padding[:, None, :, None]
    call = call_of(device, 2, length, mask=mask, deterministic=True)
    with forced(backend), contextlib.suppress(NotSupportedError):
        before = results_of(call)
        for x in (*call.tensors.values(), call.dout, call.dlse.mT):
            x[padding] = torch.nan
        assert_same(results_of(call), before, backend)


@pytest.mark.parametrize("cached", [0, 200])
@pytest.mark.parametrize("cut", [513, 530, 639])
def test_chosen_blocks_depend_on_no_later_token(device, cached, cut):
    q, k, v = torch.randn(3, 1, 768, 2, 64, device=device).bfloat16()

    def earlier():
        options = {"causal": True, "bottom_right": True, "blocks": TopKBlocks(4)}
        return attention(q[:, cached:], k, v, **options)[0][:, : cut - cached]

    before = earlier()
    for x in (q, k, v):
        x[:, cut:] = 8 * torch.randn_like(x[:, cut:])
    assert_close(earlier(), before, rtol=2**-7, atol=2**-9)
