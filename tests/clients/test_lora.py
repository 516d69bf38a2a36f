"""peft's adapters on packed weights: training, merging, exporting and saving."""

import copy

import pytest
import torch

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import (
    Float8BlockScaling,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
)

from .checkpoints import TOKENS, distance, logits, packed, stored, tiny

peft = pytest.importorskip("peft")

NVFP4, MXFP8 = NVFP4BlockScaling(), MXFP8BlockScaling()
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
TARGETS = {
    "llama": {"target_modules": "all-linear"},
    "gpt2": {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
    "qwen3_moe": EXPERTS,
    "gpt_oss": EXPERTS,
}
each_kind = pytest.mark.parametrize("kind", TARGETS)


def load(kind, folder, recipe=NVFP4, **settings):
    tiny(kind, **settings).save_pretrained(folder / "plain")
    return te.load(folder / "plain", recipe=recipe)


def widened(model, folder):
    """The same values in a model of transformers alone."""
    model.save_pretrained(folder / "saved")
    return type(model).from_pretrained(folder / "saved").to(model.device)


def adapted(model, size=0.02, **options):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=4, **options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.detach().copy_(torch.randn(parameter.shape) * size)
    return model.eval()


def gradients(model):
    tokens = TOKENS.to(model.device)
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def bytes_of(model):
    return [t.clone() for weight in packed(model).values() for t in weight._held().values()]


def assert_same_bytes(model, expected):
    assert all(torch.equal(*pair) for pair in zip(bytes_of(model), expected, strict=True))


@each_kind
@pytest.mark.parametrize("is_fused", [False, True])
def test_gradients_are_those_on_the_dequantized_model(tmp_path, kind, is_fused):
    model = load(kind, tmp_path)
    expected = gradients(adapted(widened(model, tmp_path), **TARGETS[kind]))
    if is_fused:
        te.convert(model, fuse=True)
        model.gradient_checkpointing_enable()
    model = adapted(model, **TARGETS[kind])
    got = gradients(model if kind == "gpt2" else model.train())  # GPT-2 has dropout
    assert got.keys() == expected.keys() and all("lora_" in name for name in got)
    for name, gradient in got.items():
        assert distance(gradient, expected[name]) < 1e-4, name


@pytest.mark.parametrize("targets", [EXPERTS, {"target_modules": ["q_proj", "o_proj"]}])
def test_backward_keeps_no_widened_weight(tmp_path, targets):
    model, shapes = adapted(load("qwen3_moe", tmp_path, head_dim=48), **targets), set()

    def note(tensor):
        if type(tensor) is torch.Tensor and tensor.is_floating_point():
            shapes.add(tuple(sorted(tensor.shape)))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        gradients(model)
    assert shapes and shapes.isdisjoint(tuple(sorted(w.shape)) for w in packed(model).values())


@each_kind
def test_a_merge_is_exact_and_can_be_undone(tmp_path, kind):
    model = load(kind, tmp_path)
    base, before = logits(model), bytes_of(model)
    model = adapted(model, **TARGETS[kind])
    expected = logits(model)
    assert distance(expected, base) > 1e-3

    model.merge_adapter()
    assert distance(logits(model), expected) < 1e-5
    with pytest.raises(ValueError, match="would round it away"):
        logits(model, NVFP4)
    model.unmerge_adapter()
    assert_same_bytes(model, before)
    assert torch.equal(logits(model), expected) and logits(model, NVFP4).isfinite().all()

    merged = model.merge_and_unload(safe_merge=True)
    for twin in (merged, copy.deepcopy(merged), widened(merged, tmp_path)):
        assert distance(logits(twin), expected) < 1e-5


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj"], use_dora=True, init_lora_weights=False),
        peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False),
    ],
)
def test_other_adapters_merge_too(tmp_path, config):
    model = peft.get_peft_model(load("llama", tmp_path), config)
    expected = logits(model)
    assert distance(logits(model.merge_and_unload()), expected) < 1e-5


@pytest.mark.parametrize("recipe", [NVFP4, MXFP8, Float8BlockScaling()])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_an_export_keeps_an_adapter_that_is_smaller_than_a_step(tmp_path, kind, recipe):
    def values(model):
        weights = [p for _, p in sorted(model.named_parameters()) if p.dim() > 1]
        return torch.cat([weight.detach().flatten() * 1 for weight in weights])

    model = load(kind, tmp_path, recipe, hidden_size=256)
    base, names = values(model), packed(model).keys()
    merged = adapted(model, 0.02 if recipe is NVFP4 else 0.003, **TARGETS[kind]).merge_and_unload()
    for folder in "ab":
        te.export(merged, tmp_path / folder, format="modelopt", calibration=TOKENS.to(model.device))
    first, second = stored(tmp_path / "a"), stored(tmp_path / "b")
    assert all(torch.equal(first[key].float(), second[key].float()) for key in first)

    served = te.load(tmp_path / "a")
    assert packed(served).keys() == names
    wanted, got = values(merged) - base, values(served) - base
    assert float(got @ wanted / (wanted @ wanted)) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt2"])
def test_an_export_keeps_the_grid_of_an_amax_that_exceeds_the_values(tmp_path, kind):
    tiny(kind).save_pretrained(tmp_path / "plain")
    model = te.load(tmp_path / "plain", recipe=NVFP4BlockScaling.accurate(), rounding="recipe")
    base = {name: weight.dequantize() for name, weight in packed(model).items()}
    merged = adapted(model, 0, **TARGETS[kind]).merge_and_unload()
    te.export(merged, tmp_path / "out", format="modelopt", calibration=TOKENS.to(model.device))
    for name, weight in packed(te.load(tmp_path / "out")).items():
        torch.testing.assert_close(weight.dequantize(), base[name], rtol=2**-21, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("initialization", ["pissa", "pissa_niter_2", "olora"])
def test_an_initialization_that_rewrites_a_packed_weight_raises(tmp_path, initialization, dtype):
    model = load("llama", tmp_path).to(dtype)
    before, expected = bytes_of(model), logits(model)
    with pytest.raises(ValueError, match=r"rewrites the packed weight.*init_lora_weights"):
        adapted(model, init_lora_weights=initialization)
    assert_same_bytes(model, before)
    assert torch.equal(logits(model), expected)


def test_a_packed_model_without_values_takes_adapters(tmp_path):
    config = peft.LoraConfig(**TARGETS["gpt2"])
    model = peft.get_peft_model(load("gpt2", tmp_path).to("meta"), config)
    assert packed(model) and any("lora_A" in name for name, _ in model.named_parameters())


def test_a_merged_model_exports_in_another_format(tmp_path):
    merged = adapted(load("llama", tmp_path), target_modules=["q_proj"]).merge_and_unload()
    served = te.load(te.export(merged, tmp_path / "out", MXFP8))
    assert [weight._spec.format for weight in packed(served).values()] == ["mxfp8"] * 7
    assert distance(logits(served), logits(merged)) < 0.1


def test_preparing_for_training_as_bitsandbytes_needs_it_keeps_the_bytes(tmp_path):
    tiny("qwen3_moe").bfloat16().save_pretrained(tmp_path)
    model = te.load(tmp_path, recipe=NVFP4)
    before = bytes_of(model)
    model = peft.prepare_model_for_kbit_training(model)
    assert_same_bytes(model, before)
    assert all(g.isfinite().all() for g in gradients(adapted(model, **EXPERTS)).values())


@each_kind
def test_resuming_from_save_pretrained_keeps_the_bytes(tmp_path, kind):
    """As Trainer does, when it trains the norms or embeddings of a packed model."""
    model = load(kind, tmp_path)
    te.convert(model)
    before = bytes_of(model)
    model.save_pretrained(tmp_path / "saved")
    saved = stored(tmp_path / "saved")
    assert not model.load_state_dict(saved, strict=False).unexpected_keys
    assert_same_bytes(model, before)

    values = {name: weight.dequantize() for name, weight in packed(model).items()}
    model.load_state_dict({key: -tensor for key, tensor in saved.items()}, strict=False)
    for name, weight in packed(model).items():
        assert distance(weight.dequantize(), -values[name]) < 0.15, name
