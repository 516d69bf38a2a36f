"""Windows of text, a fine-tune on some of them, and perplexity on the others."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from settings import InputError

Precision = Callable[[], AbstractContextManager[Any]]  # what a forward pass runs under


class Batches(NamedTuple):
    training: list[torch.Tensor]
    held_out: list[torch.Tensor]


def cut(tokens: torch.Tensor, context: int, batch: int, steps: int, held_out: int) -> Batches:
    """Windows are held out at random. Training draws on the others, and repeats if it must."""
    count = len(tokens) // context
    if count < held_out + batch:
        raise InputError(
            "--data",
            f"{len(tokens):,} tokens are too few: --held-out {held_out}, --batch {batch} and "
            f"--context {context} need {(held_out + batch) * context:,}",
        )
    generator, usable = torch.Generator().manual_seed(0), count - held_out
    windows = tokens[: count * context].view(count, context)
    windows = windows[torch.randperm(count, generator=generator)]
    epochs = range(math.ceil(steps * batch / usable))
    order = torch.cat([torch.randperm(usable, generator=generator) for _ in epochs])
    training = windows[order[: steps * batch]]
    return Batches(list(training.split(batch)), list(windows[usable:].split(batch)))


def loss_of(model: Any, tokens: torch.Tensor, precision: Precision) -> torch.Tensor:
    # Most CPUs multiply FP32 several times as fast as BF16.
    with torch.autocast(tokens.device.type, torch.bfloat16, tokens.is_cuda), precision():
        loss: torch.Tensor = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return loss


@torch.no_grad()
def perplexity(
    model: Any, batches: Batches, title: str, precision: Precision = nullcontext
) -> float:
    model.eval()
    total, windows = 0.0, 0
    for tokens in (bar := tqdm(batches.held_out, f"Score {title}", unit="batch")):
        total += float(loss_of(model, tokens, precision)) * len(tokens)
        windows += len(tokens)
        bar.set_postfix(perplexity=f"{math.exp(total / windows):.2f}", refresh=False)
    return math.exp(total / windows)


def fine_tune(
    model: Any, batches: Batches, rate: float, title: str, precision: Precision = nullcontext
) -> None:
    """Trains all but the embeddings, with a short warm-up and a linear decay."""
    torch.manual_seed(0)
    model.train()
    model.get_input_embeddings().requires_grad_(False)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, rate, (0.9, 0.95), weight_decay=0, fused=True)
    steps = len(batches.training)
    warm_up = math.ceil(steps / 10)
    for step, tokens in enumerate(bar := tqdm(batches.training, f"Fine-tune {title}", unit="step")):
        share = min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))
        optimizer.param_groups[0]["lr"] = rate * share
        loss = loss_of(model, tokens, precision)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
