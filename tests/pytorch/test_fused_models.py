"""te.convert's fusions in Hugging Face's models."""

import collections
import copy
import functools
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
from helpers import assert_same, each_recipe
from torch import nn
from torch.testing import assert_close

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import MXFP8BlockScaling, NVFP4BlockScaling
from transformer_engine.pytorch.models.fusion import deferred, positions, rotary, sdpa

transformers = pytest.importorskip("transformers")

from qa import check_conversion, tiny_models  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:this .* trains unquantized")
MXFP8 = MXFP8BlockScaling()
TOKENS = torch.randint(3, 128, (2, 24), generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-3, "atol": 1e-4}  # FP32 sums in another order


@functools.cache
def _original(kind):
    model = tiny_models.tiny_model(kind)[1]
    model.model.layers, model.config.use_cache = model.model.layers[:2], False
    return model.train()


def pair(kind="llama", **options):
    """A model, and a converted copy."""
    original, model = copy.deepcopy(_original(kind)), copy.deepcopy(_original(kind))
    te.convert(model, **options)
    return original, model


def step(model, loss_of=lambda outputs: outputs.loss, tokens=TOKENS, **arguments):
    torch.manual_seed(0)
    model.zero_grad()
    tokens = tokens.to(next(model.parameters()).device)
    loss = loss_of(model(input_ids=tokens, labels=tokens, **arguments))
    loss.backward()
    return [loss.detach(), *(p.grad for p in model.parameters() if p.requires_grad)]


def distance(got, expected):
    got, expected = (torch.cat([x.float().flatten() for x in each[1:]]) for each in (got, expected))
    return float((got - expected).norm() / expected.norm())


def nodes(loss):
    """Counts the autograd functions that a backward pass would run."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return collections.Counter(node.name().removesuffix("Backward") for node in seen)


def is_deferred(logits):
    return deferred.pending(logits)[0] is not None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    [
        "qwen3_moe",  # q and k norms; experts
        "gemma2",  # zero-centred norms, GELU and a soft cap
        "phi",  # LayerNorm, read by two blocks; an MLP without a gate
        "glm4",  # gate and up in one weight; interleaved and partial rotation
        "gpt_oss",  # transposed and interleaved experts with biases and a clamp
        "deepseek_v3",  # latent attention and shared experts
        "cohere",  # scaled logits
    ],
)
def test_a_family_is_fused_and_agrees_with_the_original(kind):
    original = copy.deepcopy(_original(kind))
    expected = check_conversion.training_step(original)
    problems, report = check_conversion.problems_of(original, expected)
    assert not problems and not report.unfused
    assert report.fused[""] == "the head with the loss"
    assert "rotary" in report.fused["model.layers.0.self_attn"]
    assert "inside self_attn's cast" in report.fused["model.layers.0.input_layernorm"]


def test_the_report():
    report = te.convert(copy.deepcopy(_original("mixtral")), recipe=MXFP8)
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert lines[6:] == [
        "Fused 10 of 10 blocks",
        "(the model) the head with the loss",
        "model.layers.*.self_attn (2) one GEMM for q_proj, k_proj and v_proj; rotary embeddings",
        "model.layers.*.mlp.experts (2) all experts in fused_moe",
        "model.layers.*.input_layernorm (2) RMSNorm inside self_attn's cast",
        "model.layers.*.post_attention_layernorm (2) RMSNorm in one kernel",
        "model.norm RMSNorm in one kernel",
        "91% of the weights' FLOPs are quantized, by MXFP8BlockScaling",
    ]
    # In units of 64 x 64: 4 for attention, 3 for each of 2 experts, and 2 for the head.
    assert report.quantized_share == pytest.approx(2 * (4 + 6) / (2 * (4 + 6) + 2))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"skip": "*.0.mlp"}, "named by skip"),
        ({"skip": lambda name, layer: ".0." in name and layer.out_features > 64}, "named by skip"),
        ({"fuse": False}, "fuse=False"),
    ],
)
def test_experts_that_are_left_alone_are_reported(options, reason):
    report = te.convert(copy.deepcopy(_original("mixtral")), **options)
    assert report.unfused["model.layers.0.mlp.experts"] == reason
    assert report.quantized_share == pytest.approx((14 if "skip" in options else 8) / 22)


def test_experts_that_are_quantized_already_are_not_reported_as_left_alone():
    report = te.convert(pair("mixtral")[1], skip="*.experts")
    assert not report.unfused and report.quantized_share == pytest.approx(20 / 22)

    model = nn.Sequential(nn.Linear(32, 32), te.MoE(32, 32, 8, top_k=2, device="cpu"))
    report = te.convert(model, skip="0")
    assert not report.unfused and report.quantized_share == pytest.approx(6 / 7)


def test_retaining_the_gradient_of_logits_that_the_loss_has_bypassed_warns():
    outputs = pair()[1](input_ids=TOKENS, labels=TOKENS)
    with pytest.warns(UserWarning, match="outputs.loss.*fuse=False"):
        outputs.logits.retain_grad()


@each_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "autocast"])
def test_a_step_under_each_recipe(device, recipe, dtype):
    original, fused = (each.to(device, dtype) for each in pair("qwen3", recipe=recipe))
    unfused = pair("qwen3", recipe=recipe, fuse=False)[1].to(device, dtype)
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.float32):
        expected, got, plain = step(original), step(fused), step(unfused)
    assert 0.02 < distance(got, expected) < 1.25 * distance(plain, expected)


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "glm4", "gpt_oss"])
def test_without_a_recipe_bf16_is_as_accurate_as_the_original(device, kind):
    original, fused = (each.to(device, torch.bfloat16) for each in pair(kind))
    exact = step(copy.deepcopy(original).float())
    assert distance(step(fused), exact) < 1.25 * distance(step(original), exact) + 0.02


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "autocast"])
@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
def test_wide_heads_take_the_kernels_for_their_norms_and_for_attention(gpu, kind, dtype):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 128}
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
    exact = transformers.AutoModelForCausalLM.from_config(config).to(gpu, dtype).float()
    original, fused = (copy.deepcopy(exact).to(dtype) for _ in range(2))
    te.convert(fused)
    tokens = torch.randint(3, 128, (2, 600), device=gpu)
    expected = step(exact, tokens=tokens)
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
        counts = nodes(fused(input_ids=tokens, labels=tokens).loss)
        ours, theirs = (distance(step(each, tokens=tokens), expected) for each in (fused, original))
    assert ours < 1.25 * theirs
    assert counts["_NormedRotary"] == 2 * 2 and not counts["_DeferNorm"]
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert is_hopper != any("ScaledDotProduct" in name for name in counts)


def test_a_layer_runs_three_autograd_functions_and_holds_no_logits():
    model = pair(recipe=MXFP8)[1]
    outputs = model(input_ids=TOKENS, labels=TOKENS)
    counts = nodes(outputs.loss)
    assert counts["_Linear"] == 2 * 3 and counts["_SplitAndRotate"] == 2 * 2
    assert not {"_DeferNorm", "_DeferLogits", "SiluBackward0", "NllLossBackward0"} & counts.keys()
    assert is_deferred(outputs.logits) and is_deferred(outputs.logits.float().clone())
    assert type(model(input_ids=TOKENS).logits) is torch.Tensor


@pytest.mark.parametrize("update", ["by hand", "of another batch", "after an evaluation"])
def test_logits_are_those_of_the_forward_pass_even_after_an_update(update):
    original, model = pair("gemma2")
    step(model)
    with torch.set_grad_enabled(update != "after an evaluation"):
        outputs = model(input_ids=TOKENS, labels=TOKENS)
    if update == "by hand":
        outputs.loss.backward()
    if update == "of another batch":  # a fused optimizer leaves version counters alone
        torch.optim.Adam(model.parameters(), lr=1.0, fused=True).step()
    else:
        model.lm_head.weight.data.zero_()
    assert is_deferred(outputs.logits)
    assert_close(outputs.logits + 0, original(input_ids=TOKENS).logits, **CLOSE)


def test_logits_that_are_dropped_take_no_memory():
    outputs = pair("gemma2")[1](input_ids=TOKENS, labels=TOKENS)
    loss, source = outputs.loss, weakref.ref(deferred.pending(outputs.logits)[0])
    del outputs
    assert source() is None and loss.requires_grad


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[:, :-1].argmax(-1),
        lambda x: x.transpose(1, 2).reshape(2, -1),
        lambda x: (x.transpose(0, 2).mul_(2), x + 0)[1],
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_numpy(x.detach().cpu().numpy()),
        lambda x: torch.from_dlpack(x.detach()),
        lambda x: torch.cat([x.half(), x.half()]).float().round(decimals=1).median(),
        lambda x: (x.detach().mul_(2), x + 0)[1],
        lambda x: (y := x / 2, x.detach().zero_(), y + 0)[2],
        lambda x: copy.deepcopy(x.detach()),
        saved_and_loaded,
    ],
)
def test_deferred_logits_read_like_any_tensor(read):
    expected, got = (read(each(input_ids=TOKENS, labels=TOKENS).logits) for each in pair())
    assert type(got) is torch.Tensor
    assert_close(got, expected, **CLOSE)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_loss_of_ones_own_on_the_logits(kind):
    def loss_of(outputs):
        return outputs.loss + outputs.logits.logsumexp(-1).square().mean()

    assert_close(*(step(each, loss_of) for each in pair(kind)), **CLOSE)


def test_a_frozen_head_that_is_overwritten_before_its_logits_are_read_raises():
    model = pair()[1]
    model.lm_head.requires_grad_(False)
    logits = model(input_ids=TOKENS, labels=TOKENS).logits
    model.lm_head.weight.zero_()
    with pytest.raises(RuntimeError, match="fuse=False"):
        logits.sum()


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_items_in_batch": torch.tensor(100)},
        {"shift_labels": TOKENS.flip(1), "num_items_in_batch": 7},
        {"output_router_logits": True},  # which adds to the loss in place
    ],
)
def test_the_arguments_of_the_loss(arguments):
    assert_close(*(step(each, **arguments) for each in pair("mixtral")), **CLOSE)


@pytest.mark.parametrize(
    ("recipe", "low", "high"), [(MXFP8, 0.01, 0.06), (NVFP4BlockScaling.accurate(), 0.06, 0.15)]
)
def test_a_quantized_head(recipe, low, high):
    original, model = pair(recipe=recipe, skip="model", skip_head=False)
    outputs, exact = (each(input_ids=TOKENS, labels=TOKENS) for each in (model, original))
    assert is_deferred(outputs.logits)
    assert_close(outputs.loss, model.loss_function(outputs.logits, TOKENS, 128))
    assert low < (outputs.logits - exact.logits).norm() / exact.logits.norm() < high


_PARTS = ("input_layernorm", "self_attn", "self_attn.k_proj", "mlp", "mlp.up_proj", "mlp.act_fn")


@pytest.mark.parametrize("name", [*(f"model.layers.0.{part}" for part in _PARTS), "lm_head"])
def test_hooks_see_and_change_what_they_would_without_fusions(name):
    seen, results = [], []

    def hook(module, inputs, output):
        first = output[0] if isinstance(output, tuple) else output
        seen.append(first.detach() + 0)
        return (3 * first, *output[1:]) if isinstance(output, tuple) else 3 * first

    for fuse in (True, False):
        model = pair(recipe=MXFP8, fuse=fuse)[1]
        model.get_submodule(name).register_forward_hook(hook)
        results.append(step(model))
    assert_close(*seen, **CLOSE)
    assert distance(*results) < 0.1  # without the hook it is above 0.5


def _doubled(self, x):
    return 2 * self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: setattr(model.model.layers[0].mlp, "act_fn", nn.Tanh()),
        lambda model, _: setattr(model.model.layers[0].input_layernorm, "variance_epsilon", 1.0),
        lambda model, _: setattr(model.model.layers[0].self_attn, "v_proj", nn.Identity()),
        lambda model, _: setattr(model, "loss_function", lambda logits, **_: logits.std()),
        lambda model, _: model.resize_token_embeddings(160, mean_resizing=False),
        lambda _, patch: patch.setattr(
            type(_original("llama").model.layers[0].mlp), "forward", _doubled
        ),
    ],
)
def test_changes_after_the_conversion_count(change, monkeypatch):
    models = pair()
    for model in models:
        torch.manual_seed(0)
        change(model, monkeypatch)
    assert_close(*map(step, models), **CLOSE)


def test_a_deferred_norm_is_an_ordinary_tensor_to_any_other_reader():
    original, model = pair(recipe=MXFP8)
    x, results = torch.randn(5, 64, requires_grad=True), []
    for each in (original, model):
        norm = each.model.layers[0].input_layernorm
        y = norm(x)
        assert is_deferred(y) == (each is model)
        loss = torch.utils.checkpoint.checkpoint(torch.sin, y, use_reentrant=True).sum() + y[0, 0]
        loss.backward()
        results.append((loss, x.grad.clone(), norm.weight.grad))
        x.grad = None
    assert_close(*results, **CLOSE)


class _Clamped(nn.Module):
    def forward(self, x):
        return nn.functional.silu(x).clamp(max=30)


class _StraightThrough(nn.Module):
    def forward(self, x):
        return x + (nn.functional.silu(x) - x).detach()


@pytest.mark.parametrize("activation", [nn.GELU(), _Clamped(), _StraightThrough()])
def test_an_mlp_that_only_looks_like_ours_is_left_alone(activation):
    model = copy.deepcopy(_original("llama"))
    model.model.layers[0].mlp.act_fn = activation
    expected, state = step(model), torch.get_rng_state()
    assert list(te.convert(model).unfused) == ["model.layers.0.mlp"]
    assert_same(torch.get_rng_state(), state)
    assert_close(step(model), expected, **CLOSE)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_gradient_checkpointing_gives_the_same_bits(device, kind, reentrant):
    model = pair(kind, recipe=MXFP8)[1].to(device)
    expected = step(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(model), expected)


def reads_on_the_host(call):
    reads = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            reads.append(function is torch.Tensor.__bool__)
            return function(*args, **kwargs or {})

    with Recorder():
        call()
    return sum(reads)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gemma2"])
def test_only_given_positions_are_searched_for_packed_sequences(kind):
    original, model = pair(kind)
    assert reads_on_the_host(lambda: model.model(TOKENS)) == 0
    assert reads_on_the_host(lambda: original.model(TOKENS)) > 0
    packed = (torch.arange(24) % 10)[None]
    expected = original(TOKENS, position_ids=packed).logits
    assert_close(model(TOKENS, position_ids=packed).logits, expected, **CLOSE)
    assert_close(model(TOKENS, None, packed).logits, expected, **CLOSE)
    assert not torch.allclose(original(TOKENS).logits, expected, **CLOSE)


def test_positions_that_depend_on_the_tokens_do_not_count_as_a_models_own():
    from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VLTextModel

    assert positions.counts_positions(transformers.LlamaModel)
    others = (transformers.RobertaModel, transformers.LlamaForCausalLM, Qwen2VLTextModel)
    assert not any(map(positions.counts_positions, others))


def test_layers_share_their_rotary_tables_until_those_change(monkeypatch):
    (original, model), made, tables = pair(), [], rotary._Style.tables
    monkeypatch.setattr(rotary._Style, "tables", lambda *args: made.append(1) or tables(*args))
    step(model)
    assert len(made) == 1

    def negate_sines(layer, args, kwargs):
        kwargs["position_embeddings"][1].neg_()

    for each in (original, model):
        each.model.layers[1].register_forward_pre_hook(negate_sines, with_kwargs=True)
    with torch.no_grad():
        assert_close(model(TOKENS).logits, original(TOKENS).logits, **CLOSE)
    assert len(made) == 3


def test_a_fused_model_is_still_its_old_self(tmp_path):
    with torch.device("meta"), torch.inference_mode():
        empty = type(_original("mixtral"))(_original("mixtral").config)
        assert not te.convert(empty).unfused
    original, model = pair("mixtral", recipe=MXFP8)
    assert isinstance(model, type(original)) and type(model).__name__ == type(original).__name__
    assert_same(model.state_dict(), original.state_dict())
    hidden = model(input_ids=TOKENS, output_hidden_states=True).hidden_states
    assert [type(each) for each in hidden] == [torch.Tensor] * 3

    model, expected = pair("mixtral", recipe=MXFP8)[1], step(pair("mixtral", recipe=MXFP8)[1])
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(step(other), expected)
    gc.collect()
    gc.disable()
    try:
        step(model)
        references = [weakref.ref(each) for each in model.parameters()]
        del model
        assert not any(each() is not None for each in references)
    finally:
        gc.enable()


def test_a_fused_model_compiles():
    original, model = pair("qwen3", recipe=MXFP8)
    eager = step(model)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    compiled = step(model)
    assert distance(compiled, eager) < 0.1 < 2 * distance(compiled, step(original))


def test_training_without_any_recipe_warns_once(recwarn):
    model = pair()[1]
    step(model), step(model)
    with te.autocast(enabled=False):
        step(pair()[1])
    assert sum("trains unquantized" in str(each.message) for each in recwarn) == 1


@pytest.mark.parametrize("convert_first", [True, False])
def test_a_recipe_and_the_fused_loss_reach_through_peft(convert_first):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    original, model = (copy.deepcopy(_original("llama")) for _ in range(2))
    if convert_first:
        te.convert(model, recipe=MXFP8)
    original, model = (
        (torch.manual_seed(0), peft.get_peft_model(m, config))[1] for m in (original, model)
    )
    if not convert_first:
        te.convert(model, skip="*.lora_[AB]", recipe=MXFP8)
    assert is_deferred(model(input_ids=TOKENS, labels=TOKENS).logits)
    assert 0.02 < distance(step(model), step(original)) < 0.3
    with te.autocast(enabled=False):
        assert_close(step(model), step(original), **CLOSE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_first_step_may_be_checkpointed(reentrant):
    """That step probes transformers' attention, which the checkpoint must not notice."""
    original, model = pair()
    stock = inspect.unwrap(transformers.AttentionInterface()["sdpa"])
    transformers.AttentionInterface.register("sdpa", stock)
    sdpa.install.cache_clear()
    sdpa.agrees.cache_clear()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(step(model), step(original), **CLOSE)
    assert transformers.AttentionInterface()["sdpa"] is not stock
