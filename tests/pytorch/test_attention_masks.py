"""An attention_mask applies under every mask type, and costs nothing where it is redundant."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from transformer_engine.pytorch.attention import (
    TopKBlocks,
    attention,
    last_attention_backend,
    masked,
)
from transformer_engine.pytorch.attention.backends import passes as kernels
from transformer_engine.pytorch.attention.backends.first_use import arch_of
from transformer_engine.pytorch.attention.context_parallel import ContextRanks
from transformer_engine.pytorch.attention.sparse import mask_lists

pytestmark = pytest.mark.filterwarnings("ignore:.*slow reference")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}  # FP32 sums over 64 channels, against FP64


def core(**options):
    return te.DotProductAttention(2, 64, **{"qkv_format": "bshd"} | options)


def inputs(device, queries=20, keys=None, dtype=torch.float32):
    lengths = queries, keys or queries, keys or queries
    return [
        torch.randn(2, n, 2, 64, device=device, dtype=dtype, requires_grad=True) for n in lengths
    ]


def future(length, device):
    return torch.ones(1, 1, length, length, dtype=torch.bool, device=device).triu(1)


def documents(length, cut, device):
    """Megatron's mask with `reset_attention_mask`."""
    mask = future(length, device)
    mask[..., cut:, :cut] = True
    return mask


def formula(q, k, v, hidden):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / 8
    probabilities = scores.masked_fill(hidden, -1e30).softmax(-1) * ~hidden
    return torch.einsum("bhqk,bkhd->bqhd", probabilities, v.double()).flatten(-2).to(q.dtype)


def assert_same_function(got, expected, leaves):
    bounds = CLOSE if got.dtype == torch.float32 else {"rtol": 1e-2, "atol": 1e-2}
    assert_close(got, expected, **bounds)
    dout = torch.randn_like(got)
    ours, theirs = (torch.autograd.grad(y, leaves, dout) for y in (got, expected))
    assert_close(ours, theirs, **bounds)


@pytest.fixture
def extras(monkeypatch):
    """The extras of each call that reaches a back end."""
    seen, choose = [], kernels.choose

    def spy(problem, switches):
        seen.append(problem.extras)
        return choose(problem, switches)

    monkeypatch.setattr(kernels, "choose", spy)
    return seen


@pytest.mark.parametrize("kind", ["no_mask", "causal", "causal_bottom_right"])
@pytest.mark.parametrize("shape", [(2, 2, 20, 27), (20, 27), (2, 1, 1, 27), (2, 1, 20, 1)])
def test_a_mask_applies_on_top_of_the_type(device, kind, shape):
    qkv, mask = inputs(device, 20, 27), torch.rand(shape, device=device) < 0.3
    diagonal = {"no_mask": 99, "causal": 1, "causal_bottom_right": 8}[kind]
    hidden = mask | torch.ones(20, 27, dtype=torch.bool, device=device).triu(diagonal)
    assert_same_function(core(attn_mask_type=kind)(*qkv, mask), formula(*qkv, hidden), qkv)


def test_left_padding_in_a_layer_with_the_default_type(device, extras):
    layer = te.TransformerLayer(32, 32, 2, attn_input_format="bshd", device=device).eval()
    x, padding = torch.randn(1, 24, 32, device=device), torch.arange(24, device=device) < 8
    assert_close(layer(x, padding[None, None, None])[:, 8:], layer(x[:, 8:]))
    assert extras == [(), ()]


def test_a_mask_applies_beside_lengths(device):
    qkv, sums = inputs(device), torch.tensor([0, 12, 24], device=device)
    padding = torch.arange(20, device=device) >= 12
    lengths = {"cu_seqlens_q": sums, "cu_seqlens_kv": sums, "attn_mask_type": "padding_causal"}
    for mask in (
        documents(20, 5, device),
        (torch.arange(20, device=device) == 3).view(1, 1, 1, 20),
    ):
        hidden = mask | future(20, device) | padding | padding[:, None]
        assert_same_function(core()(*qkv, mask, **lengths), formula(*qkv, hidden), qkv)


def test_self_attention_takes_the_lengths_of_its_keys_from_its_queries(device):
    options = {"attn_mask_type": "no_mask", "qkv_format": "bshd", "device": device}
    layer, x = te.MultiheadAttention(32, 2, **options).eval(), torch.randn(1, 9, 32, device=device)
    assert_close(layer(x, cu_seqlens_q=torch.tensor([0, 5]))[:, :5], layer(x[:, :5]))


@pytest.mark.parametrize("options", [{}, {"attention_dropout": 0.5}, {"window_size": (9, 0)}])
def test_a_redundant_mask_takes_the_same_kernel_as_none(device, options, extras):
    qkv, module, results = inputs(device, 128, dtype=torch.bfloat16), core(**options), []
    for mask in (None, future(128, device)):
        torch.manual_seed(1)
        results.append((module(*qkv, mask), last_attention_backend().name))
    assert torch.equal(results[0][0], results[1][0]) and results[0][1] == results[1][1]
    assert extras[0] == extras[1]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_layers_of_a_pass_share_one_reading(device, mode, monkeypatch):
    readings, hides_more = [], masked.hides_more
    monkeypatch.setattr(masked, "hides_more", lambda c: readings.append(1) or hides_more(c))
    qkv, layers = inputs(device), [core() for _ in range(4)]
    with mode():
        mask = future(20, device)
        for passes in (1, 2):
            outputs = [layer(*qkv, mask.detach()) for layer in layers]
            assert len(readings) == passes
            assert_close(outputs[-1], formula(*qkv, mask), **CLOSE)
            mask.data[..., 9:, :9] = True  # which leaves the version as it is


def test_a_mask_that_changes_between_layers_is_read_again(device):
    qkv, mask, layers = inputs(device), future(20, device), [core(), core()]
    layers[0](*qkv, mask)
    mask[..., 9:, :9] = True
    assert_close(layers[1](*qkv, mask), formula(*qkv, mask), **CLOSE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(device, reentrant):
    for mask in (future(20, device), documents(20, 7, device)):
        qkv = inputs(device)
        checkpoint(core(), *qkv, mask, use_reentrant=reentrant).square().sum().backward()
        expected = torch.autograd.grad(formula(*qkv, mask).square().sum(), qkv)
        assert_close([x.grad for x in qkv], list(expected), **CLOSE)


@pytest.mark.parametrize("sizes", [(2, 1, 150, 300), (1, 2, 300, 128), (2, 1, 1, 150)])
def test_block_lists_of_a_mask(device, sizes):
    queries, keys = 200 if sizes[2] == 1 else sizes[2], sizes[3]
    qkv, mask = inputs(device, queries, keys, torch.float16), torch.rand(sizes, device=device) < 0.5
    mask[..., :128, :128], mask[..., 128:256, :128] = False, True
    got = attention(*qkv, blocks=mask_lists.lists_of_mask(mask, queries, keys))[0]
    assert_same_function(got.flatten(-2), formula(*qkv, mask), qkv)


@pytest.mark.parametrize("sparse_kernel", [False, True])
def test_what_a_mask_hides_altogether_may_hold_nan(device, sparse_kernel, monkeypatch):
    monkeypatch.setattr(mask_lists, "_has_sparse_kernel", lambda *_: sparse_kernel)
    qkv, padding = inputs(device, 150, dtype=torch.float16), torch.arange(150, device=device) < 9
    mask = future(150, device) | padding
    poisoned = [x.masked_fill(padding[:, None, None], torch.nan) for x in qkv]
    assert_same_function(core()(*poisoned, mask), formula(*qkv, mask), qkv)


@pytest.mark.parametrize("sparse_kernel", [False, True])
def test_one_compiled_graph_serves_every_mask(device, sparse_kernel, extras, monkeypatch):
    monkeypatch.setattr(mask_lists, "_has_sparse_kernel", lambda *_: sparse_kernel)
    qkv = inputs(device, 150, dtype=torch.float16)
    torch.compiler.reset()
    compiled = torch.compile(core(), fullgraph=True, dynamic=not sparse_kernel, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for mask in (future(150, device), documents(150, 70, device)):
            assert_same_function(compiled(*qkv, mask), formula(*qkv, mask), qkv)
    assert extras == ([("blocks",)] * 2 if sparse_kernel else [(), ("mask",)])


def test_one_captured_graph_serves_every_mask_on_a_fused_kernel(gpu):
    qkv, mask, module = inputs(gpu, 256, dtype=torch.float16), future(256, gpu), core()
    with torch.no_grad():
        module(*qkv, documents(256, 9, gpu))
        module(*qkv, mask)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = module(*qkv, mask)
        if not arch_of(gpu).startswith(("sm8", "sm90", "sm12", "gfx942")):
            pytest.skip("needs a GPU with block-sparse kernels")
        assert last_attention_backend().name in ("sm90", "sm120", "triton")
        for values in (future(256, gpu), documents(256, 100, gpu)):
            mask.copy_(values)
            graph.replay()
            assert_close(y, formula(*qkv, mask), rtol=1e-2, atol=1e-2)


def test_a_captured_graph_with_dropout_keeps_the_kernel_of_its_warm_up(gpu):
    qkv, mask = inputs(gpu, 128, dtype=torch.float16), future(128, gpu)
    module = core(attention_dropout=0.1)
    with torch.no_grad():
        module(*qkv, mask)
        warm_up = last_attention_backend().name
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = module(*qkv, mask)
    graph.replay()
    assert last_attention_backend().name == warm_up != "reference" and y.isfinite().all()


def test_what_takes_no_mask_accepts_a_redundant_one():
    q, k, v = (x.flatten(0, 1) for x in inputs("cpu"))
    edges, module = torch.tensor([0, 15, 40]), core(qkv_format="thd")
    packed = {"cu_seqlens_q": edges, "cu_seqlens_kv": edges}
    torch.compiler.reset()
    for run in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        assert_close(run(q, k, v, documents(40, 15, "cpu"), **packed), module(q, k, v, **packed))
        with pytest.raises(RuntimeError, match="thd takes no attention_mask that hides more"):
            run(q, k, v, documents(40, 20, "cpu"), **packed)
    of_padded_batch = (torch.arange(25) >= torch.tensor([[15], [25]]))[:, None, None]
    assert_close(module(q, k, v, of_padded_batch, **packed), module(q, k, v, **packed))

    qkv, module = inputs("cpu", 400), core(blocks=TopKBlocks(2))
    assert_close(module(*qkv, future(400, "cpu")), module(*qkv))
    with pytest.raises(NotImplementedError, match="TopKBlocks takes no attention_mask"):
        module(*qkv, documents(400, 9, "cpu"))


@pytest.mark.parametrize(("rows", "columns"), [(True, False), (True, True), (False, False)])
def test_a_mask_under_context_parallelism_may_hold_one_ranks_tokens(rows, columns):
    x, own, ranks = torch.zeros(1, 4, 1, 8), [2, 3, 4, 5], ContextRanks((None,), 2, 1)
    options = {"causal": True, "window": (-1, -1), "bottom_right": False}
    for mask, hides in ((future(8, "cpu"), False), (documents(8, 4, "cpu"), True)):
        mask = mask[:, :, own if rows else slice(None)][..., own if columns else slice(None)]
        mask = masked.check_mask(mask, x, x, ranks)
        call = masked.MaskedCall(x, x, x, mask, options, ranks, ())
        assert masked.hides_more(call) == hides


@pytest.mark.parametrize("mask", [torch.zeros(2, 1, 20, 20), torch.zeros(2, 20) > 0, "causal"])
def test_a_bad_mask_is_named(mask):
    with pytest.raises((TypeError, ValueError), match="attention_mask"):
        core()(*inputs("cpu"), mask)
