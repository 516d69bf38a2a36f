"""te.load on sharded, foreign and damaged checkpoints."""

import json
import random

import pytest
import torch
from helpers import assert_same
from safetensors import safe_open
from safetensors.torch import save_file
from served import LAYOUTS, MXFP8, NVFP4, Model, converted, run, stored_weight, tensors_in, tokens
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_engine.pytorch as te

SINGLE, INDEX, Q = "model.safetensors", "model.safetensors.index.json", "block.q_proj.weight"


def rewrite(folder, change, metadata=None):
    tensors = {key: tensor.clone() for key, tensor in tensors_in(folder).items()}
    change(tensors)
    save_file(tensors, folder / SINGLE, metadata)


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def assert_refused(folder, message, error=ValueError):
    """And the model is as it was."""
    model = Model()
    before = [(type(m), dict(m._parameters)) for m in model.modules()]
    values = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(error, match=message):
        te.load(model, folder)
    for module, (kind, parameters) in zip(model.modules(), before, strict=True):
        assert type(module) is kind
        assert all(module._parameters[name] is old for name, old in parameters.items())
    assert_same(list(model.parameters()), values)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", [NVFP4, MXFP8])
def test_shards_of_another_writer_serve_unquantized_inputs(device, tmp_path, recipe, layout):
    te.export(converted(), tmp_path, recipe, layout, calibration=tokens())
    stored = {key: tensor.clone() for key, tensor in tensors_in(tmp_path).items()}
    plain = Model()
    plain.load_state_dict(
        {
            key: stored_weight(stored, key) if f"{key}_scale" in stored else stored[key]
            for key in plain.state_dict().keys() - {"lm_head.weight"}
        },
        strict=False,
    )
    # A weight's tensors lie in different files, beside a tied twin and a KV cache's scale.
    stored |= {"lm_head.weight": stored["embed.weight"].clone(), "block.k_scale": torch.ones(())}
    places = {key: f"part {number % 3}.safetensors" for number, key in enumerate(sorted(stored))}
    (tmp_path / SINGLE).unlink()
    for name in set(places.values()):
        save_file({key: stored[key] for key in stored if places[key] == name}, tmp_path / name)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))

    loaded = te.load(Model().to(device), tmp_path)
    for name in set(places.values()):  # the model no longer depends on them
        (tmp_path / name).write_bytes(b"")
    expected = run(plain, tokens(), None)
    torch.testing.assert_close(run(loaded, tokens(device), None).cpu(), expected, rtol=0, atol=1e-4)
    error = (run(loaded, tokens(device), recipe).cpu() - expected).norm() / expected.norm()
    assert 1e-4 < error < 0.1


@pytest.mark.parametrize("recipe", [NVFP4, MXFP8])
def test_no_weight_is_widened_on_the_way_in(tmp_path, recipe):
    class Widest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            if type(out) is torch.Tensor and out.element_size() > 1 and not out.is_meta:
                self.size = max(self.size, out.numel())
            return out

    te.export(te.Linear(128, 256, device="cpu"), tmp_path, recipe)
    with Widest() as widest:
        layer = te.load(te.Linear(128, 256, device="meta"), tmp_path, device="cpu")
    assert widest.size == 256  # the bias
    held = sum(tensor.nbytes for tensor in layer.weight.copies().tensors())
    assert held == (128 * 256 * 9 // 16 + 4 if recipe is NVFP4 else 128 * 256 * 33 // 32)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_amax_comes_back_exactly_unless_the_scale_was_changed(tmp_path, layout):
    layers = torch.nn.ModuleList(torch.nn.Linear(16, 2) for _ in range(40))
    amaxes = [layer.weight.abs().max().item() for layer in layers]
    te.load(layers, te.export(layers, tmp_path, NVFP4, layout))
    assert [layer.weight._amax_rowwise.item() for layer in layers] == amaxes

    with safe_open(tmp_path / SINGLE, "pt") as file:
        notes = json.loads(file.metadata()["transformer_engine"])
    metadata = {"transformer_engine": json.dumps(notes | {"crc32": {}})}
    key, factor = (
        ("0.weight_scale_2", 2) if layout == "modelopt" else ("0.weight_global_scale", 0.5)
    )
    rewrite(tmp_path, lambda tensors: tensors[key].mul_(factor), metadata)
    assert te.load(layers, tmp_path)[0].weight._amax_rowwise.item() == pytest.approx(2 * amaxes[0])


def put(key, make):
    return lambda tensors: tensors.update({key: make(tensors.get(key))})


def first_byte(value):
    def make(tensor):
        tensor.view(torch.uint8)[0, 0] = value
        return tensor

    return make


@pytest.mark.parametrize(
    ("recipe", "key", "make", "problem"),
    [
        (NVFP4, f"{Q}_packed", lambda t: t[:-1], r"is torch.uint8 \[31, 16\]"),
        (NVFP4, f"{Q}_scale", lambda t: t.T.contiguous(), r"is .* \[2, 32\]"),
        (NVFP4, f"{Q}_scale", torch.Tensor.float, "is torch.float32"),
        (NVFP4, f"{Q}_scale", first_byte(0x7F), "holds NaN"),
        (NVFP4, f"{Q}_scale", first_byte(0xB8), "holds NaN or a negative"),
        (NVFP4, f"{Q}_global_scale", torch.zeros_like, "is 0.0"),
        (NVFP4, f"{Q}_global_scale", lambda t: t * torch.nan, "is nan"),
        (NVFP4, f"{Q}_global_scale", lambda t: t.repeat(3), r"is torch.float32 \[3\]"),
        (NVFP4, "block.q_proj.input_global_scale", lambda _: -torch.ones(1), "is -1.0"),
        (NVFP4, f"{Q}_zero_point", lambda _: torch.ones(1), "has no place"),
        (NVFP4, Q, lambda _: torch.ones(32, 32), "has no place"),
        (MXFP8, Q, first_byte(0xFF), "holds NaN"),
        (MXFP8, Q, torch.Tensor.float, "is torch.float32"),
        (MXFP8, f"{Q}_scale", first_byte(0xFF), "holds NaN"),
        (MXFP8, "embed.weight", lambda t: t[:5], r"is torch.float32 \[5, 32\]"),
        (MXFP8, "embed.weight", lambda t: t.to(torch.float8_e4m3fn), "is torch.float8"),
        (MXFP8, "lm_head.weight", lambda _: torch.ones(10, 32), "differs from embed.weight"),
    ],
)
def test_an_inconsistent_tensor_is_named(tmp_path, recipe, key, make, problem):
    rewrite(te.export(converted(), tmp_path, recipe), put(key, make))
    assert_refused(tmp_path, f"tensor {key} in .* {problem}")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", [NVFP4, MXFP8])
def test_any_missing_tensor_is_named(tmp_path, recipe, layout):
    whole = {
        k: t.clone() for k, t in tensors_in(te.export(Model(), tmp_path, recipe, layout)).items()
    }
    for key in whole:
        save_file({k: t for k, t in whole.items() if k != key}, tmp_path / SINGLE)
        assert_refused(tmp_path, f"tensor {key} is missing")


def test_a_file_that_is_cut_anywhere_names_the_tensor_there(tmp_path):
    file = te.export(converted(), tmp_path, NVFP4) / SINGLE
    whole = file.read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:start])
    del header["__metadata__"]
    for key, entry in header.items():
        file.write_bytes(whole[: start + random.Random(key).randrange(*entry["data_offsets"])])
        assert_refused(tmp_path, f"{SINGLE}: it is truncated at tensor {key}[ :]")
    for content, message in (
        (b"", "inside its header"),
        (whole[: start - 1], "inside its header"),
        (whole + b"\0", "cannot read"),
        (b"<html>Not found</html>", "cannot read"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (whole.replace(b'\\"version\\": 2', b'\\"version\\": 3'), "format version 3"),
    ):
        file.write_bytes(content)
        assert_refused(tmp_path, message)


@pytest.mark.parametrize("recipe", [NVFP4, MXFP8])
def test_a_changed_bit_in_any_tensor_is_noticed(tmp_path, recipe):
    file = te.export(converted(), tmp_path, recipe, calibration=tokens()) / SINGLE
    whole = file.read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:start])
    del header["__metadata__"]
    for key, entry in header.items():
        damaged = bytearray(whole)
        damaged[start + random.Random(key).randrange(*entry["data_offsets"])] ^= 1
        file.write_bytes(damaged)
        assert_refused(tmp_path, f"tensor {key} in .* fails its checksum")
    file.write_bytes(whole[:-512] + bytes(512))  # as a download into a preallocated file leaves it
    assert_refused(tmp_path, "fails its checksum")


def test_files_of_two_exports_are_not_mixed(tmp_path):
    ours, other = (te.export(converted(), tmp_path / n, NVFP4, max_shard_bytes=2500) for n in "ab")
    for file in ours.glob("model*"):
        content = file.read_bytes()
        file.write_bytes((other / file.name).read_bytes())
        assert_refused(ours, "is from another export")
        file.write_bytes(content)
    (te.export(converted(), tmp_path / "c", NVFP4) / SINGLE).rename(ours / SINGLE)
    assert_refused(ours, "holds two checkpoints")


def test_our_shards_and_their_faults(tmp_path):
    model = converted()
    te.export(model, tmp_path, MXFP8, max_shard_bytes=2500)
    assert_same(run(te.load(Model(), tmp_path), tokens(), MXFP8), run(model, tokens(), MXFP8))
    index = json.loads((tmp_path / INDEX).read_text())
    places = index["weight_map"]
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors_in(tmp_path).values())
    assert places["embed.weight"] == "model-00001-of-00005.safetensors"

    for name, message, error in (
        (places["block.up_proj.weight"], f"puts tensor {Q} in .* which lacks it", ValueError),
        ("../model.safetensors", f"puts tensor {Q} in .* not beside it", ValueError),
        (
            "gone.safetensors",
            f"no file .*gone.safetensors, the shard of tensor {Q}",
            FileNotFoundError,
        ),
    ):
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": places | {Q: name}}))
        assert_refused(tmp_path, message, error)
    del places[Q]
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    assert_refused(tmp_path, f"omits tensor {Q}, which")
    (tmp_path / INDEX).unlink()
    assert_refused(tmp_path, "has neither", FileNotFoundError)


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        (LAYOUTS[0], {"quant_method": "awq"}, "quant_method .* is 'awq'"),
        (LAYOUTS[0], {"quantization_status": "frozen"}, "quantization_status"),
        (LAYOUTS[0], {"transform_config": {"config_groups": {}}}, "has a transform_config"),
        (LAYOUTS[0], {"config_groups": {"a": {"weights": {"num_bits": 4}}}}, "the weights of a"),
        (LAYOUTS[0], {"config_groups": []}, "config_groups in"),
        (LAYOUTS[1], {"quant_algo": "NVFP4_AWQ"}, "quant_algo .* is 'NVFP4_AWQ'"),
        (LAYOUTS[1], {"group_size": 32}, "group_size"),
        (LAYOUTS[1], {"quant_algo": "MXFP8", "group_size": 32}, f"tensor {Q} in"),
    ],
)
def test_a_config_that_means_something_else_is_refused(tmp_path, layout, change, message):
    te.export(converted(), tmp_path, NVFP4, layout)
    if layout == "modelopt":
        edit_json(tmp_path / "hf_quant_config.json", lambda c: c["quantization"].update(change))
    else:
        edit_json(tmp_path / "config.json", lambda c: c["quantization_config"].update(change))
    assert_refused(tmp_path, message, (ValueError, NotImplementedError))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved(tmp_path, encoding):
    model = converted()
    file = te.export(model, tmp_path, NVFP4) / "config.json"
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert_same(run(te.load(Model(), tmp_path), tokens(), NVFP4), run(model, tokens(), NVFP4))
    file.write_text("{", encoding)
    assert_refused(tmp_path, "config.json is not valid JSON")
    file.write_text("{}", encoding)
    assert_refused(tmp_path, "is no quantized checkpoint")


def test_bad_arguments_are_named(tmp_path):
    te.export(converted(), tmp_path, NVFP4)
    assert_refused(tmp_path / "nowhere", "folder is .*nowhere", FileNotFoundError)
    with pytest.raises(ValueError, match=r"no model_type.*te\.load\(model, folder\)"):
        te.load(tmp_path)
    with pytest.raises(TypeError, match="folder is missing"):
        te.load(Model())
    with pytest.raises(TypeError, match="model must be"):
        te.load(tmp_path, Model())
    model = Model()
    model.register_buffer("angles", torch.empty(3, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="buffer angles is on the meta device"):
        te.load(model, tmp_path)
    model = Model()
    model.block.q_proj.forward = torch.relu
    with pytest.raises(ValueError, match=f"{Q} .* its forward was replaced"):
        te.load(model, tmp_path)
