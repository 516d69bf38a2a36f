"""Holds a GPU's MXFP8 against the CPU's, on a trained model's own inputs and gradients.

Each linear layer's three GEMMs run on both devices at the default precision, and every row of every
result must agree within 1%. Trained models have massive values, which random data lacks.
The output head, which te.convert leaves unquantized, counts only with --head.
"""

from __future__ import annotations

import argparse
import importlib
import sys

import torch
from torch import Tensor

import transformer_engine.pytorch as te
from benchmarks.language_model import MODEL, passages
from transformer_engine.common.recipe import MXFP8BlockScaling

LIMIT = 0.01


def record_layers(name: str, ids: Tensor, head: bool) -> dict[str, list[Tensor]]:
    """x, w and dy of each linear layer in a step of training, in BF16."""
    models = importlib.import_module("transformers").AutoModelForCausalLM
    model = models.from_pretrained(name, dtype=torch.bfloat16).to(ids.device)
    names = {layer: name for name, layer in model.named_modules()}
    recorded: dict[str, list[Tensor]] = {}

    def record(layer: torch.nn.Linear, inputs: tuple[Tensor], y: Tensor) -> None:
        tensors = recorded[names[layer]] = [inputs[0].detach(), layer.weight.detach()]
        y.register_hook(tensors.append)

    for layer in names:
        if isinstance(layer, torch.nn.Linear) and (head or layer is not model.lm_head):
            layer.register_forward_hook(record)
    model(ids, labels=ids, use_cache=False).loss.backward()
    return recorded


def run_layer(x: Tensor, w: Tensor, dy: Tensor, device: torch.device) -> list[Tensor]:
    """y, dx and dw as matrices."""
    layer = te.Linear(w.shape[1], w.shape[0], bias=False, params_dtype=w.dtype, device=device)
    layer.weight.data.copy_(w)
    x = x.flatten(0, -2).to(device).requires_grad_()
    with te.autocast(recipe=MXFP8BlockScaling()):
        y = layer(x)
    gradients = torch.autograd.grad(y, (x, layer.weight), dy.flatten(0, -2).to(device))
    return [y.detach(), *gradients]


def worst_row(got: Tensor, expected: Tensor) -> float:
    """The largest relative error of a row. A row of zeros must be matched exactly."""
    expected = expected.to(got.device).double()
    errors = (got.double() - expected).norm(dim=1)
    return float(torch.where(errors == 0, 0, errors / expected.norm(dim=1)).max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the model hub, or a folder")
    parser.add_argument("--sequences", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=2048, help="of each sequence")
    parser.add_argument("--head", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this check needs a GPU")
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    ids = passages(options.sequences, options.tokens, options.model).to(gpu)
    errors = {}
    for name, (x, w, dy) in record_layers(options.model, ids, options.head).items():
        results = run_layer(x, w, dy, gpu), run_layer(x, w, dy, cpu)
        for what, got, expected in zip(("y", "dx", "dw"), *results, strict=True):
            errors[f"{what} of {name}"] = worst_row(got, expected)
    failed = [name for name, error in errors.items() if not error <= LIMIT]
    for name in failed or [max(errors, key=errors.__getitem__)]:
        print(f"The worst row in {name} is off by {errors[name]:.2%}.")
    print(f"{len(errors) - len(failed)} passed, {len(failed)} failed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
