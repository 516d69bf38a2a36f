"""te.convert on Hugging Face's models, and peft on top of it."""

import copy
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.models import trainer
from transformer_engine.pytorch.module import extra_state

FIXTURES = Path(__file__).parent / "fixtures"
HEAD = {"lm_head": "the output head"}
UNCALLED = "its parent reads its weight and never calls it"
OUTCOMES = {
    "llama": (14, HEAD),
    "gpt2": (8, HEAD),
    "mamba": (6, {f"backbone.layers.{n}.mixer.dt_proj": UNCALLED for n in (0, 1)} | HEAD),
}


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def train(model, batch, witness, scaling=None, steps=12):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    for _ in range(steps):
        with te.autocast(recipe=scaling):
            loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        witness.losses.append(loss.item())


@pytest.mark.parametrize("name", OUTCOMES)
@pytest.mark.parametrize("scaling", ["MXFP8BlockScaling", "DelayedScaling"])
def test_convert_train_and_save(language_model, witness, tmp_path, name, scaling):
    model, batch = language_model(name)
    original = copy.deepcopy(model).eval()
    report, (count, skipped) = te.convert(model), OUTCOMES[name]
    assert len(report.converted) == count and report.skipped == skipped
    torch.testing.assert_close(model.eval()(**batch).logits, original(**batch).logits)

    train(model.train(), batch, witness, getattr(recipe, scaling)())
    witness.assert_trained_in_fp8(count)

    original.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path)
    loaded, problems = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values())
    assert_same(loaded.state_dict(), original.state_dict())
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert tied == model.config.tie_word_embeddings


@pytest.mark.parametrize(
    "scaling",
    [
        "MXFP8BlockScaling",
        "NVFP4BlockScaling",
        "DelayedScaling",
        "Float8CurrentScaling",
        "Float8BlockScaling",
    ],
)
def test_conv1d_is_a_linear_layer_with_its_weight_transposed(scaling):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    layer, twin = conv1d(37, 100), te.Linear(100, 37, device="cpu")
    weight, x, dy = layer.weight, torch.randn(50, 100), torch.randn(50, 37)
    twin.load_state_dict({"weight": weight.t(), "bias": layer.bias})
    te.convert(layer)
    assert layer.weight is weight and weight.shape == (100, 37) and isinstance(layer, conv1d)

    def steps(module):
        torch.manual_seed(0)
        for first in (True, False):
            with te.autocast(recipe=getattr(recipe, scaling)()):
                y = module(x.requires_grad_(), is_first_microbatch=first)
            gradients = torch.autograd.grad(y, (x, module.bias, module.weight), dy)
        return y, *gradients

    *expected, dw = steps(twin)
    assert_same(steps(pickle.loads(pickle.dumps(layer))), (*expected, dw.t()))


@pytest.mark.parametrize("convert_first", [True, False])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_lora_fine_tune(language_model, witness, tmp_path, name, convert_first):
    peft = pytest.importorskip("peft")
    base, batch = language_model(name)
    base.get_output_embeddings().weight.detach().mul_(10)  # a frozen head caps the logits
    plain, frozen = copy.deepcopy(base), {p: p.clone() for p in base.parameters()}
    config = peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=name == "gpt2")
    if convert_first:
        te.convert(base)
    model = peft.get_peft_model(base, config)
    if not convert_first:
        te.convert(model, skip="*.lora_[AB]")
    wrappers = [m for m in model.modules() if isinstance(m, peft.tuners.lora.LoraLayer)]
    assert {type(m).__name__ for m in wrappers} == {"Linear"}

    train(model, batch, witness, steps=20)
    witness.assert_trained_in_fp8(OUTCOMES[name][0])
    assert all(torch.equal(now, before) for now, before in frozen.items())

    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(plain, tmp_path)
    expected = loaded.eval()(**batch).logits
    torch.testing.assert_close(model.eval()(**batch).logits, expected)
    merged = model.merge_and_unload()(**batch).logits
    torch.testing.assert_close(merged, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "scaling"),
    [("llama", "MXFP8BlockScaling"), ("mixtral", "MXFP8BlockScaling"), ("llama", "DelayedScaling")],
)
def test_trainer_follows_a_bound_recipe_and_resumes_with_the_same_bits(
    language_model, tmp_path, name, scaling
):
    pytest.importorskip("accelerate")
    model = language_model(name)[0]
    from qa import check_trainers

    model.resize_token_embeddings(check_trainers.VOCABULARY, mean_resizing=False)
    assert check_trainers.problem_of("Trainer", model, getattr(recipe, scaling)(), tmp_path) is None
    checkpoint = tmp_path / "whole/checkpoint-2"
    assert (checkpoint / "delayed_scales_0.pt").exists() == (scaling == "DelayedScaling")
    _, problems = type(model).from_pretrained(checkpoint, output_loading_info=True)
    assert not any(problems.values())


@pytest.mark.filterwarnings("ignore")
def test_trainer_resumes_the_delayed_scales_under_adapters(language_model, tmp_path):
    pytest.importorskip("accelerate")
    peft, model = pytest.importorskip("peft"), language_model("llama")[0]
    from qa import check_trainers

    model.resize_token_embeddings(check_trainers.VOCABULARY, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4))
    assert check_trainers.problem_of("Trainer", model, recipe.DelayedScaling(), tmp_path) is None


def test_the_file_of_delayed_scales_is_never_stale_or_misread(tmp_path):
    def trainer_of(name, scaling):
        model = torch.nn.ModuleDict({name: torch.nn.Linear(32, 32)})
        te.convert(model, skip_head=False)
        with te.autocast(recipe=scaling):
            model[name](torch.randn(4, 32)).sum().backward()
        return SimpleNamespace(model=model, args=SimpleNamespace(process_index=0, world_size=1))

    file = tmp_path / "delayed_scales_0.pt"
    (tmp_path / "delayed_scales_1.pt").touch()
    trainer._save(trainer_of("a", recipe.DelayedScaling()), tmp_path)
    assert list(tmp_path.iterdir()) == [file] and torch.load(file)["version"] == 1
    other = trainer_of("b", recipe.DelayedScaling())
    before = extra_state.encode(other.model["b"]._scaling)
    with pytest.warns(UserWarning, match="no delayed scales for .*b"):
        trainer._load(other, tmp_path)
    assert before.numel() and torch.equal(extra_state.encode(other.model["b"]._scaling), before)
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(ValueError, match="damaged; delete it"):
        trainer._load(other, tmp_path)
    trainer._save(trainer_of("a", recipe.MXFP8BlockScaling()), tmp_path)
    assert not file.exists()


def test_the_first_format_of_delayed_scales_loads():
    """Saved after one step with inputs of 2, weights of 0.5 and gradients of 1."""
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(32, 32)})
    te.convert(model, skip_head=False)
    args = SimpleNamespace(process_index=0, world_size=1)
    trainer._load(SimpleNamespace(model=model, args=args), FIXTURES / "trainer_v1")
    scales = model["a"]._scaling
    assert scales.forward.scale.tolist() == [448 / 2, 448 / 0.5, 1]
    assert scales.forward.past.tolist() == [[0, 0, 0, 2], [0, 0, 0, 0.5], [0, 0, 0, 0]]
    assert scales.gradient.scale.tolist() == [57344, 1]


@pytest.mark.parametrize("is_converted", [False, True])
def test_the_precision_report_covers_stacked_experts(language_model, is_converted):
    model, batch = language_model("mixtral")
    stack = "model.layers.0.mlp.experts"
    model.get_submodule(stack).down_proj.detach()[:, :, ::16] *= 300  # these flush the others
    if is_converted:
        te.convert(model)
    report = te.precision_report(model, batch, recipe.NVFP4BlockScaling())
    names = [name for name in report.layers if name.startswith("model.layers.0.")]
    assert names[4:] == [f"{stack}.gate_up_proj", f"{stack}.down_proj"]
    first, second = (report.layers[name]["NVFP4"] for name in names[4:])
    assert all(0.05 < error < 0.3 for error in first[:3])
    assert first.weight_flushed < 0.2 and second.weight_flushed > 0.8
    skip = report.skip_list(0)
    assert skip.count(stack) == 1 and not any(name.startswith(f"{stack}.") for name in skip)
    if not is_converted:
        assert te.convert(model, skip).unfused[stack] == "named by skip"


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_experts_load_from_the_files_of_save_pretrained(language_model, tmp_path, shard_size):
    """Those have a tensor for each expert, and small shards divide a stack's experts among them."""
    saved, model = (language_model("mixtral")[0] for _ in range(2))
    saved.save_pretrained(tmp_path, max_shard_size=shard_size)
    te.convert(model)
    for file in tmp_path.glob("*.safetensors"):
        assert model.load_state_dict(load_file(file), strict=False).unexpected_keys == []
    assert_same(model.state_dict(), saved.state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected key.*stray"):
        model.load_state_dict(saved.state_dict() | {"stray": torch.ones(1)})
