"""te.export, and the way back through te.load. tests/clients has Hugging Face's models."""

import copy
import gc
import json
import pickle
import shutil
import sys
import weakref
from pathlib import Path

import pytest
import torch
from helpers import assert_same, train_step
from safetensors import safe_open
from served import (
    LAYOUTS,
    MXFP8,
    NVFP4,
    Block,
    Model,
    converted,
    run,
    stored_weight,
    tensors_in,
    tokens,
)

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import (
    Float8BlockScaling,
    Float8CurrentScaling,
    NVFP4BlockScaling,
)
from transformer_engine.pytorch.serving import exporting, folders

FIXTURES = Path(__file__).parent / "fixtures"
ACCURATE = NVFP4BlockScaling.accurate()
RECIPES = {"nvfp4": NVFP4, "mxfp8": MXFP8}
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
pytestmark = pytest.mark.filterwarnings("error:.*a server")


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def as_bytes(tensors):
    return {
        k: (t.dtype, t.shape, t.flatten().view(torch.uint8).tolist()) for k, t in tensors.items()
    }


@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "recipe", [NVFP4, NVFP4BlockScaling(disable_2d_quantization=True), ACCURATE, MXFP8]
)
def test_a_loaded_model_computes_what_training_did(device, tmp_path, recipe, dtype, layout):
    model, x = converted(device).to(dtype), tokens(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(3):
        with te.autocast(recipe=recipe):
            trained = model(x)
        optimizer.step(trained.square().mean().backward())
    with te.autocast(recipe=recipe):
        trained = model(x).detach()

    assert te.export(model, tmp_path, recipe, layout) == tmp_path
    with torch.device("meta"):
        empty = Model().to(dtype)
    loaded = te.load(empty, tmp_path, device=device)
    assert_same(run(loaded, x, recipe), trained)
    assert loaded.lm_head.weight is loaded.embed.weight and loaded.block.steps == 3

    stored = tensors_in(tmp_path)
    assert "lm_head.weight" not in stored
    for name, layer in loaded.block.named_children():
        assert layer.weight.get_usages() == {"rowwise": True, "columnwise": False}
        values = layer.weight.dequantize(dtype=torch.float32).cpu().double()
        # The global scale and our three FP32 products each round once.
        expected = stored_weight(stored, f"block.{name}.weight")
        torch.testing.assert_close(values, expected, rtol=5 * 2**-24, atol=0)


@each_layout
@pytest.mark.parametrize("convert", [True, False])
def test_fused_layers_share_their_global_scales(tmp_path, layout, convert):
    model, batches = converted() if convert else Model(), [tokens()[:1, :4], tokens()[:1, 4:]]
    te.export(model, tmp_path, NVFP4, layout, calibration=batches)
    assert model.training and isinstance(model.block.q_proj, te.Linear) == convert
    stored, is_ct = tensors_in(tmp_path), layout == "compressed-tensors"
    suffixes = (
        ("weight_global_scale", "input_global_scale")
        if is_ct
        else ("weight_scale_2", "input_scale")
    )

    def assert_scale(name, suffix, amax):
        full = torch.tensor(2688.0)
        expected = (full / amax).reshape(1) if is_ct else amax / full
        assert_same(stored[f"block.{name}_proj.{suffix}"], expected.detach())

    for group in (("q", "k", "v"), ("gate", "up"), ("down",)):
        weights = [model.get_parameter(f"block.{name}_proj.weight") for name in group]
        for name in group:
            assert_scale(name, suffixes[0], max(weight.abs().max() for weight in weights))
    for name in "qkv":
        assert_scale(name, suffixes[1], model.embed.weight.abs().max())


def test_shared_scales_survive_copies_and_the_compiler(device):
    recipe = NVFP4BlockScaling(disable_stochastic_rounding=True)
    block, x = Block().to(device), torch.randn(20, 32, device=device)
    block.k_proj.weight.detach().mul_(2.3)
    apart = copy.deepcopy(block)
    te.convert(block), te.convert(apart, share_scales=False)
    expected = train_step(block, x, recipe)
    assert not torch.equal(train_step(apart, x, recipe)[0], expected[0])
    assert_same(train_step(apart, x, MXFP8), train_step(block, x, MXFP8))
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(train_step(block, x, recipe, forward=compiled), expected)

    twins = copy.deepcopy(block), pickle.loads(pickle.dumps(block))
    block.k_proj.weight.detach().mul_(1.3)
    for twin in twins:
        assert_same(train_step(twin, x, recipe), expected)


def test_layers_that_share_a_scale_are_freed_without_the_collector():
    gc.disable()
    try:
        weight = weakref.ref(converted().block.q_proj.weight)
        assert weight() is None
    finally:
        gc.enable()


def test_weights_that_were_trained_with_a_scale_each(tmp_path):
    model = Model()
    te.convert(model, share_scales=False)
    with pytest.raises(ValueError, match=r"block.q_proj \(and 2 more\) was trained with an"):
        te.export(model, tmp_path / "shared", NVFP4)
    te.export(model, tmp_path / "shared", NVFP4, share_scales=True)
    stored = tensors_in(tmp_path / "shared")
    assert len({float(stored[f"block.{name}_proj.weight_global_scale"]) for name in "qkv"}) == 1
    loaded = te.load(Model(), te.export(model, tmp_path / "apart", NVFP4, share_scales=False))
    assert_same(run(loaded, tokens(), NVFP4), run(model, tokens(), NVFP4))


@pytest.mark.parametrize("packed_peer", [False, True])
def test_searched_weights_are_stored_with_one_scale(tmp_path, packed_peer):
    """A search rounds its amax up, and a weight that was packed without one does not."""
    model = Model()
    te.convert(model, share_scales=False)
    if packed_peer:
        with te.quantized_model_init(recipe=NVFP4BlockScaling(disable_2d_quantization=True)):
            model.block.k_proj = te.Linear(32, 8, bias=False, device="cpu")
        model.block.k_proj.weight.detach().copy_(torch.randn(8, 32))
    te.export(model, tmp_path, ACCURATE, share_scales=True)
    stored = tensors_in(tmp_path)
    assert len({float(stored[f"block.{name}_proj.weight_global_scale"]) for name in "qkv"}) == 1


class Experts(te.GroupedLinear):
    def forward(self, x):
        return super().forward(x, [5, 0, x.shape[:-1].numel() - 5])


OUR_MODULES = {
    "linear": lambda **to: te.Linear(64, 37, **to),
    "split": lambda **to: te.LayerNormLinear(64, 30, parameters_split={"a": 7, "b": 23}, **to),
    "swiglu": lambda **to: te.LayerNormMLP(64, 96, activation="swiglu", **to),
    "experts": lambda **to: Experts(3, 64, 40, **to),
    "layer": lambda **to: te.TransformerLayer(64, 96, 4, num_gqa_groups=2, **to).eval(),
    "ops": lambda **to: te.ops.Sequential(
        te.ops.Linear(64, 32, **to), te.ops.GELU(), te.ops.Linear(32, 8, **to)
    ),
}


@each_recipe
@each_layout
@pytest.mark.filterwarnings("ignore:calibration never reached")
@pytest.mark.parametrize("make", OUR_MODULES.values(), ids=OUR_MODULES)
def test_our_own_modules(device, tmp_path, make, layout, recipe):
    model, x = make(device=device), torch.randn(6, 3, 64, device=device)
    te.export(model, tmp_path / "first", recipe, layout, calibration=x)
    loaded = te.load(make(device="meta"), tmp_path / "first", device=device)
    assert all(isinstance(p, te.QuantizedTensor) for p in loaded.parameters() if p.dim() == 2)
    assert_same(run(loaded, x, recipe), run(model, x, recipe))

    te.export(loaded, tmp_path / "second", recipe, layout, calibration=x)
    assert as_bytes(tensors_in(tmp_path / "second")) == as_bytes(tensors_in(tmp_path / "first"))


@each_recipe
def test_a_model_that_is_held_in_low_precision(tmp_path, recipe):
    with te.quantized_model_init(recipe=recipe):
        model = te.LayerNormMLP(64, 96, device="cpu")
    loaded = te.load(
        te.LayerNormMLP(64, 96, device="cpu"), te.export(model, tmp_path / "a", recipe)
    )
    assert_same(loaded.fc1_weight.copies().row.tensors(), model.fc1_weight.copies().row.tensors())
    with pytest.raises(ValueError, match="fc1_weight is held in"):
        te.export(model, tmp_path / "b", MXFP8 if recipe is NVFP4 else NVFP4)


@pytest.mark.parametrize("recipe", [NVFP4, MXFP8, Float8BlockScaling(), Float8CurrentScaling()])
def test_our_mixture_of_experts(device, tmp_path, recipe):
    def make(device):
        return te.MoE(64, 128, 3, shared_ffn_hidden_size=32, bias=True, device=device)

    model, x = make(device), torch.randn(20, 64, device=device)
    te.export(model, tmp_path / "first", recipe, calibration=x)
    assert "experts.w1.2.weight_scale" in tensors_in(tmp_path / "first")
    loaded = te.load(make("meta"), tmp_path / "first", device=device)
    assert sum(isinstance(p, te.QuantizedTensor) for p in loaded.parameters()) == 4
    torch.testing.assert_close(run(loaded, x, recipe), run(model, x, recipe))
    te.export(loaded, tmp_path / "second", calibration=x)
    first, second = (as_bytes(tensors_in(tmp_path / name)) for name in ("first", "second"))
    assert all(second[key] == first[key] for key in first if "input" not in key)


def test_calibration_sees_inside_a_fused_layer_and_covers_idle_experts(tmp_path):
    mlp, x = te.LayerNormMLP(64, 96, activation="relu", device="cpu"), torch.randn(9, 64)
    te.export(mlp, tmp_path / "mlp", NVFP4, "modelopt", calibration=lambda model: model(x))
    normed = torch.nn.functional.layer_norm(x, (64,))
    stored = tensors_in(tmp_path / "mlp")
    torch.testing.assert_close(stored["fc1_input_scale"] * 2688, normed.abs().max())
    hidden = (normed @ mlp.fc1_weight.T).max().item()
    assert stored["fc2_input_scale"].item() * 2688 == pytest.approx(hidden, rel=0.19)

    with pytest.warns(UserWarning, match="never reached weight1"):
        te.export(
            Experts(3, 64, 8, device="cpu"), tmp_path / "moe", NVFP4, "modelopt", calibration=x
        )
    stored = tensors_in(tmp_path / "moe")
    amaxes = torch.stack([x[:5].abs().max(), x.abs().max(), x[5:].abs().max()])
    assert_same(torch.stack([stored[f"input{i}_scale"] for i in range(3)]), amaxes / 2688)


def test_skipped_layers_a_quantized_head_and_zeros(tmp_path):
    model = Model()
    model.block.down_proj.weight.detach().zero_()
    te.convert(model, skip="*.[qkv]_proj", skip_head=False)
    te.export(torch.compile(model), tmp_path, NVFP4, dtype=torch.bfloat16)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config["ignore"] == ["block.q_proj", "block.k_proj", "block.v_proj"]
    assert config["config_groups"]["group_0"]["input_activations"] is None

    loaded = te.load(Model(), tmp_path)
    assert isinstance(loaded.lm_head.weight, te.NVFP4Tensor)
    assert not isinstance(loaded.block.q_proj, te.Linear)
    assert_same(loaded.embed.weight, model.embed.weight.bfloat16().float())
    assert not loaded.block.down_proj.weight.dequantize().any()
    with pytest.warns(UserWarning, match="only some of block.gate_proj, block.up_proj"):
        te.export(model, tmp_path, NVFP4, skip="*.up_proj", overwrite=True)
    assert_same(tensors_in(tmp_path)["block.up_proj.weight"], model.block.up_proj.weight.detach())


def test_stacked_experts_are_stored_as_they_are_with_a_warning(tmp_path):
    model = converted()
    model.experts = torch.nn.Parameter(torch.randn(2, 32, 32))
    with pytest.warns(UserWarning, match="stay unquantized: experts"):
        te.export(model, tmp_path, NVFP4)
    assert_same(tensors_in(tmp_path)["experts"], model.experts.detach())


def test_nothing_is_overwritten_unasked_and_other_files_stay(tmp_path):
    model, folder = converted(), tmp_path / "new" / "checkpoint"
    te.export(model, folder, NVFP4, "modelopt", max_shard_bytes=2000)
    (folder / "model-backup.safetensors").write_text("mine too")
    (folder / "notes").mkdir()
    (folder / "notes" / "config.json").write_text("mine")
    before = files_in(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        te.export(model, folder, MXFP8)
    with pytest.raises(NotADirectoryError):
        te.export(model, folder / "config.json", MXFP8, overwrite=True)
    assert files_in(tmp_path) == before

    te.export(model, folder, MXFP8, overwrite=True)
    names = {file.relative_to(folder).as_posix() for file in files_in(tmp_path)}
    assert names == {
        "config.json",
        "model.safetensors",
        "model-backup.safetensors",
        "notes/config.json",
    }
    assert (folder / "notes" / "config.json").read_text() == "mine"
    assert len({(folder / name).stat().st_mode for name in names}) == 1


@pytest.mark.parametrize("failing", ["write_json", "rename"])
def test_an_interrupted_export_leaves_the_old_checkpoint(tmp_path, monkeypatch, failing):
    te.export(converted(), tmp_path / "old", NVFP4)
    before, rename = files_in(tmp_path), Path.rename

    def interrupt(source, target):
        if failing == "write_json" or source.name == "new":
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(folders, "_exchange", lambda *_: False)
    monkeypatch.setattr(Path if failing == "rename" else exporting, failing, interrupt)
    for name in ("old", "other"):
        with pytest.raises(KeyboardInterrupt):
            te.export(converted(), tmp_path / name, MXFP8, overwrite=True)
    assert files_in(tmp_path) == before and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_step_of_an_overwrite_loses_nothing(tmp_path, monkeypatch, can_exchange):
    """A copy of the disk after each step is what a kill at that moment would leave."""
    old, new, disk, kills = converted(), converted(), tmp_path / "disk", []
    (te.export(old, disk / "c", NVFP4, max_shard_bytes=4000) / "notes.txt").write_text("mine")
    can_exchange = can_exchange and sys.platform != "win32"

    def with_a_copy(step):
        def run_step(*arguments):
            result = step(*arguments)
            kills.append(shutil.copytree(disk, tmp_path / str(len(kills))))
            return result

        return run_step

    with monkeypatch.context() as patch:
        if not can_exchange:
            patch.setattr(folders, "_exchange", lambda *_: False)
        for owner, step in ((Path, "rename"), (folders, "_carry_over"), (folders, "_exchange")):
            patch.setattr(owner, step, with_a_copy(getattr(owner, step)))
        te.export(new, disk / "c", NVFP4, "modelopt", overwrite=True)

    is_new = []
    for kill in kills:
        assert (kill / "c" / "config.json").exists() or not can_exchange
        loaded = te.load(Model(), kill / "c")
        is_new.append(torch.equal(loaded.embed.weight, new.embed.weight))
        expected = run(new if is_new[-1] else old, tokens(), NVFP4)
        assert_same(run(loaded, tokens(), NVFP4), expected)
        te.export(new, kill / "c", MXFP8, overwrite=True)
        assert [path.name for path in kill.iterdir()] == ["c"]
        assert (kill / "c" / "notes.txt").read_text() == "mine"
    assert is_new[-1] and not any(is_new[:-1]) and len(kills) >= 3


def test_an_export_clears_neither_a_running_one_nor_a_users_folder(tmp_path):
    model, folder = converted(), tmp_path / "c"
    for name in ("c.old-20261231", "c.partial-results"):
        (tmp_path / name).mkdir()

    def calibration(_):
        te.export(converted(), folder, MXFP8)
        model(tokens())

    te.export(model, folder, NVFP4, calibration=calibration, overwrite=True)
    assert_same(run(te.load(Model(), folder), tokens(), NVFP4), run(model, tokens(), NVFP4))
    assert len(list(tmp_path.iterdir())) == 3


def test_wrappers_inside_a_model_leave_no_trace_in_the_names(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def wrapped(model):
        model.block.k_proj = checkpoint_wrapper(model.block.k_proj)
        model.block = torch.compile(model.block, backend="eager")
        return model

    plain = Model()
    model = wrapped(copy.deepcopy(plain))
    for name, each in (("plain", plain), ("wrapped", model)):
        te.convert(each, skip="*.down_proj")
        te.export(each, tmp_path / name, NVFP4)
    assert as_bytes(tensors_in(tmp_path / "wrapped")) == as_bytes(tensors_in(tmp_path / "plain"))
    assert (
        len({(tmp_path / name / "config.json").read_text() for name in ("plain", "wrapped")}) == 1
    )
    loaded = te.load(wrapped(Model()), tmp_path / "plain")
    with torch.compiler.set_stance("force_eager"):
        assert_same(run(loaded, tokens(), NVFP4), run(plain, tokens(), NVFP4))


@each_recipe
def test_weights_that_training_quantized_from_bf16(tmp_path, recipe):
    model = converted()
    te.export(model, tmp_path / "fp32", recipe, cast_from=torch.bfloat16, dtype=torch.bfloat16)
    te.export(model.bfloat16(), tmp_path / "bf16", recipe)
    assert as_bytes(tensors_in(tmp_path / "fp32")) == as_bytes(tensors_in(tmp_path / "bf16"))


def test_a_buffer_may_be_infinite_but_not_nan(tmp_path):
    model = converted()
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    assert_same(tensors_in(te.export(model, tmp_path / "a", dtype=torch.half))["mask"], model.mask)
    model.mask[0] = torch.nan
    with pytest.raises(ValueError, match="mask holds NaN"):
        te.export(model, tmp_path / "b")


def with_a_large_bias():
    model = converted()
    model.block.q_proj.bias.detach()[3] = 1e6
    return model


def spoiled(name="block.up_proj.weight", value=torch.nan):
    model = converted()
    model.get_parameter(name).detach().view(-1)[5] = value
    return model


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "gpt2"}, TypeError, "model must be"),
        ({"model": torch.nn.GELU()}, ValueError, "no linear layer"),
        ({"model": te.Linear(40, 8, device="cpu")}, ValueError, "weight has 40 input features"),
        ({"model": te.Linear(32, 8, device="meta")}, ValueError, "weight is on the meta device"),
        ({"model": spoiled()}, ValueError, "block.up_proj.weight holds NaN"),
        ({"model": with_a_large_bias(), "dtype": torch.half}, ValueError, "q_proj.bias .* beyond"),
        ({"model": spoiled("embed.weight")}, ValueError, "embed.weight holds NaN"),
        ({"model": spoiled("block.q_proj.bias", torch.inf)}, ValueError, "bias holds NaN or inf"),
        ({"model": spoiled(value=1e6), "cast_from": torch.half}, ValueError, "range of cast_from"),
        ({"cast_from": "bf16"}, TypeError, "cast_from is"),
        ({"folder": ""}, TypeError, "folder must be"),
        ({"recipe": "nvfp4"}, TypeError, "recipe must be"),
        ({"recipe": Float8BlockScaling(w_block_scaling_dim=1)}, ValueError, "w_block_scaling_dim"),
        ({"format": "fp8"}, ValueError, "format is 'fp8', which cannot hold weights in NVFP4"),
        ({"quantize_experts": "yes"}, TypeError, "quantize_experts"),
        ({"format": "gguf"}, ValueError, "format is 'gguf'"),
        ({"calibration": []}, ValueError, "calibration ran none"),
        ({"calibration": "some text"}, TypeError, "calibration must be"),
        ({"skip": "router"}, ValueError, "skip has 'router'"),
        ({"dtype": torch.int8}, TypeError, "dtype is torch.int8"),
        ({"tokenizer": "gpt2"}, TypeError, "tokenizer must"),
        ({"max_shard_bytes": "5GB"}, TypeError, "max_shard_bytes must"),
    ],
)
def test_bad_arguments_are_named_and_write_nothing(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        te.export(**{"model": converted(), "folder": tmp_path / "a", "recipe": NVFP4} | arguments)
    assert not list(tmp_path.iterdir())


def fixture_model():
    layers = {name: torch.nn.Linear(32, 3, bias=False) for name in ("gate_proj", "up_proj")}
    for index, layer in enumerate(layers.values()):
        layer.weight.data = (torch.arange(96.0).view(3, 32) * 37 % 101 - 50) / (64 + 36 * index)
    return torch.nn.ModuleDict(layers)


def export_fixture(folder, recipe, layout):
    def calibration(model):
        for layer in model.values():
            layer(torch.full((1, 32), 3.0))

    te.export(fixture_model(), folder, recipe, layout, calibration=calibration, rounding="recipe")


@each_layout
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("version", [1, 2])
def test_every_version_is_still_read(version, name, layout):
    fixture = FIXTURES / f"checkpoints_v{version}" / f"{layout}-{name}"
    model, x = fixture_model(), torch.randn(4, 32)
    te.convert(model)
    for key, layer in te.load(fixture_model(), fixture).items():
        assert_same(run(layer, x, RECIPES[name]), run(model[key], x, RECIPES[name]))


@each_layout
@pytest.mark.parametrize("name", RECIPES)
def test_version_2_is_still_written(tmp_path, name, layout):
    def described(folder):
        with safe_open(folder / "model.safetensors", "pt") as opened:
            header = opened.metadata()
        files = {f.name: json.loads(f.read_text()) for f in folder.glob("*.json")}
        return header, {key: content | {"producer": None} for key, content in files.items()}

    fixture = FIXTURES / "checkpoints_v2" / f"{layout}-{name}"
    export_fixture(tmp_path, RECIPES[name], layout)
    assert as_bytes(tensors_in(tmp_path)) == as_bytes(tensors_in(fixture))
    assert described(tmp_path) == described(fixture)
