"""The way from a pretrained model to a served one, and the runs that it is compared with."""

import json
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import transformer_engine.pytorch as te
from settings import InputError
from transformer_engine.common.atomic_files import write_text
from transformer_engine.common.recipe import MXFP8BlockScaling, NVFP4BlockScaling, Recipe
from transformer_engine.pytorch.serving.huggingface import readable
from tuning import Batches, cut, fine_tune, perplexity

# Only the forward pass has to match the server, so gradients are left unquantized, and weights get
# blocks of 1x16, which round finer than the tiles that a quantized backward pass needs.
RECIPES: dict[str, Recipe] = {
    "nvfp4": NVFP4BlockScaling(disable_2d_quantization=True, backward_override="dequantized"),
    "mxfp8": MXFP8BlockScaling(backward_override="dequantized"),
}
CALIBRATION_BATCHES = 4


def choose_device(name: str | None) -> torch.device:
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise InputError("--device", error) from None


def pretrained(kind: Any, name: str, **options: Any) -> Any:
    try:
        with readable(name) as source:
            return kind.from_pretrained(source, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise InputError("MODEL", f"cannot load {name}: {error}") from None


def original(name: str, device: torch.device) -> Any:
    """The model's BF16 values in FP32, in which small updates are not lost."""
    return pretrained(AutoModelForCausalLM, name, dtype=torch.bfloat16).to(device, torch.float32)


def inspect(model: Any, tokens: torch.Tensor, args: Namespace) -> list[str]:
    """Writes the report, and returns the layers that are over the budget."""
    with tqdm(desc="Report", unit="layer") as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
        report = te.precision_report(model, batch, RECIPES[args.recipe], progress=progress)
    write_text(args.out / "report.html", report.to_html(args.model))
    write_text(args.out / "report.json", report.to_json())
    return report.skip_list(args.budget, gradients=False)


def load(folder: Path, device: torch.device) -> Any:
    return te.load(folder, device=device, dtype=None if device.type == "cuda" else torch.float32)


def score_packed(model: Any, batches: Batches, title: str, recipe: Recipe) -> dict[str, float]:
    """Packed layers quantize their inputs too only under an autocast."""
    alone, both = f"{title}, weights only", f"{title}, weights and inputs"
    return {
        alone: perplexity(model, batches, alone),
        both: perplexity(model, batches, both, lambda: te.autocast(recipe=recipe)),
    }


def generate(model: Any, tokenizer: Any, prompt: str, length: int) -> str:
    if tokenizer.chat_template is not None:
        turn = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    tokens, mask = (inputs[key].to(model.device) for key in ("input_ids", "attention_mask"))
    with (
        tqdm(total=length, desc="Generate", unit="token") as bar,
        model.register_forward_hook(lambda *_: bar.update() and None),
    ):
        output = model.generate(tokens, attention_mask=mask, max_new_tokens=length, do_sample=False)
    return str(tokenizer.decode(output[0, tokens.shape[1] :], skip_special_tokens=True))


def run(args: Namespace, text: str) -> None:
    device, recipe, name = choose_device(args.device), RECIPES[args.recipe], args.recipe.upper()
    tokenizer = pretrained(AutoTokenizer, args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"], device=device)
    batches = cut(tokens, args.context, args.batch, args.steps, args.held_out)
    model = original(args.model, device)
    limit = getattr(model.config, "max_position_embeddings", args.context)
    if not 2 <= args.context <= limit:
        raise InputError("--context", f"{args.model} takes from 2 to {limit} tokens")
    scores = {"BF16": perplexity(model, batches, "BF16")}

    skip = inspect(model, batches.training[0], args)
    conversion = te.convert(model, skip)
    print(conversion, flush=True)
    if not conversion.converted:
        raise InputError("--budget", f"every layer's error is above {args.budget}")

    with tempfile.TemporaryDirectory(dir=args.out) as folder:
        try:
            te.export(model, Path(folder, "rounded"), recipe, args.format, dtype=torch.bfloat16)
        except (ValueError, NotImplementedError) as error:
            raise InputError(
                "MODEL", f"cannot export it with --format {args.format}: {error}"
            ) from None
        rounded = load(Path(folder, "rounded"), device)
    scores |= score_packed(rounded, batches, f"{name} rounded", recipe)
    del rounded

    fine_tune(model, batches, args.learning_rate, name, lambda: te.autocast(recipe=recipe))
    checkpoint = te.export(
        model,
        args.out / "checkpoint",
        recipe,
        args.format,
        calibration=tqdm(batches.training[:CALIBRATION_BATCHES], "Calibrate", unit="batch"),
        dtype=torch.bfloat16,
        tokenizer=tokenizer,
        overwrite=args.overwrite,
    )
    model = load(checkpoint, device)
    scores |= score_packed(model, batches, f"{name} fine-tuned", recipe)
    answer = generate(model, tokenizer, args.prompt, args.new_tokens)

    # Any fine-tune learns the text, so the fair comparison is with one of equal length.
    model = original(args.model, device)
    fine_tune(model, batches, args.learning_rate, "BF16")
    for parameter in model.parameters():
        parameter.detach().copy_(parameter.detach().bfloat16())
    scores["BF16 fine-tuned"] = perplexity(model, batches, "BF16 fine-tuned")

    size = sum(file.stat().st_size for file in checkpoint.glob("*.safetensors"))
    results = {"perplexity": scores, "skipped": skip, "checkpoint_bytes": size, "answer": answer}
    write_text(args.out / "results.json", json.dumps(results, indent=1))
    print(f"\n{args.prompt}\n{answer}\n\nPerplexity on {args.held_out} held-out windows")
    for title, score in scores.items():
        print(f"  {title:40}{score:8.2f}")
    print(f"The checkpoint is in {checkpoint} ({size / 1e6:.0f} MB), beside report.html.")
