"""Runs te.precision_report on a Hugging Face model and a little text."""

from __future__ import annotations

import argparse
import json
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

import transformer_engine.pytorch as te
from transformer_engine.cli.common import recipes
from transformer_engine.common.atomic_files import write_text
from transformer_engine.pytorch.quantization import default_device
from transformer_engine.pytorch.serving.files import MODELOPT_CONFIG
from transformer_engine.pytorch.serving.huggingface import model_class, readable

_CHARACTERS_PER_TOKEN = 64  # a generous bound, which limits how much of a large file is read
# The classes whose loss takes the input's own tokens as labels.
_LANGUAGE_MODELS = ("CausalLM", "LMHeadModel", "MaskedLM", "ConditionalGeneration")


def _check_output(flag: str, file: Path | None) -> None:
    if file is None:
        return
    # The output is written to a temporary file and renamed, so its folder must be writable too.
    is_stream = file.exists() and not file.is_file()
    needed = [file] * file.exists() + [file.resolve().parent] * (not is_stream)
    if file.is_dir() or not all(os.access(path, os.W_OK) for path in needed):
        raise ValueError(f"{flag} is {file}, which cannot be written")


def _text(file: Path | None, tokens: int) -> str:
    if file is None:
        return "\n\n".join(topics[name] for name in ("objects", "types", "compound"))
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(tokens * _CHARACTERS_PER_TOKEN)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read --text {file} as UTF-8: {error}") from None
    if "\0" in text or not text.strip():
        raise ValueError(f"--text {file} holds no UTF-8 text")
    return text


def _model(name: str, source: str, device: torch.device) -> Any:
    transformers = import_module("transformers")
    dtype = "auto" if device.type == "cuda" else torch.float32  # FP32 is faster on a CPU
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if getattr(config, "quantization_config", None) or Path(name, MODELOPT_CONFIG).exists():
            raise ValueError("it is quantized already; the report needs the original weights")
        kind = model_class(config) or transformers.AutoModel
        model = kind.from_pretrained(source, dtype=dtype, trust_remote_code=False)
    except Exception as error:  # each of the libraries behind this has errors of its own
        raise ValueError(f"cannot load MODEL {name}: {error}") from None
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"MODEL {name} takes {model.main_input_name}, not text; call te.precision_report "
            "with a batch for it"
        )
    return model.to(device)


def _tokens(model: Any, source: str, text: str, options: argparse.Namespace) -> Tensor:
    """Returns the text's token ids, as [1, at most --tokens]."""
    limit = getattr(model.config, "max_position_embeddings", None) or options.tokens
    count, tokenizer = min(options.tokens, limit), None
    try:
        tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(
            source, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        if any(Path(source).glob("tokenizer*")):
            raise ValueError(f"cannot load the tokenizer of {options.model}: {error}") from None
    # Without files, transformers makes one that knows only special tokens and perhaps a space.
    if tokenizer is not None and len(tokenizer) > len(tokenizer.all_special_ids) + 1:
        count = min(count, tokenizer.model_max_length)
        tokens = torch.tensor([tokenizer(text, truncation=True, max_length=count)["input_ids"]])
    elif options.text is not None:
        raise ValueError(f"--text needs a tokenizer, and none can be loaded from {options.model}")
    else:
        print(f"{options.model} has no tokenizer, so its input is random tokens", file=sys.stderr)
        vocabulary = model.get_input_embeddings().weight.shape[0]
        tokens = torch.randint(vocabulary, (1, count), generator=torch.Generator().manual_seed(0))
    if tokens.shape[1] < 2:
        raise ValueError("--text and --tokens must give at least two tokens")
    return tokens


def _progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        end = "\n" if done == total else ""
        print(f"\rMeasured {done} of {total} layers", end=end, file=sys.stderr, flush=True)


def _measure(options: argparse.Namespace) -> te.PrecisionReport:
    if find_spec("transformers") is None:
        raise ValueError("this command needs transformers: pip install transformers")
    _check_output("--json", options.json)
    _check_output("--html", options.html)
    text, device = _text(options.text, options.tokens), options.device or default_device()
    with readable(options.model) as source:
        model = _model(options.model, source, device)
        batch = {"input_ids": _tokens(model, source, text, options).to(device)}
    if type(model).__name__.endswith(_LANGUAGE_MODELS):
        batch["labels"] = batch["input_ids"]
    elif model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = batch["input_ids"]
    chosen = {name: recipes()[name] for name in options.recipes}
    return te.precision_report(model, batch, chosen, progress=_progress)


def run(options: argparse.Namespace) -> int:
    try:
        report = _measure(options)
        print(report)
        for recipe in report.recipes if options.budget is not None else ():
            skip = report.skip_list(options.budget, recipe, gradients=not options.forward_only)
            print(f"\n{recipe}: {len(skip)} of {len(report.layers)} layers are over the budget")
            print(f"te.convert(model, skip={json.dumps(skip)})")
        if options.json is not None:
            write_text(options.json, report.to_json())
        if options.html is not None:
            write_text(options.html, report.to_html(options.model))
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
