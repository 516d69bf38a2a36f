"""What each mode of quantized attention costs a trained model, with every layer quantized.

Run it as `python -m benchmarks.quantized_attention_quality`. It needs transformers.
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field

import torch
from torch import Tensor

from benchmarks.language_model import MODEL, LanguageModel, passages
from transformer_engine.cli.common import name_of, table
from transformer_engine.common.plan import ATTENTION_QUANTIZATIONS
from transformer_engine.pytorch.attention import attention
from transformer_engine.pytorch.quant.comparison import relative_error
from transformer_engine.pytorch.quantization import default_device


@dataclass
class Mode:
    name: str
    errors: list[float] = field(default_factory=list)  # of each layer's output, in each passage
    losses: list[Tensor] = field(default_factory=list)  # of each token
    divergences: list[Tensor] = field(default_factory=list)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, exact = (
            attention(q, k, v, causal=True, quantization=name)[0] for name in (self.name, "none")
        )
        self.errors.append(relative_error(out, exact.float()))
        return out

    def note(self, passage: Tensor, predicted: Tensor, exact: Tensor) -> None:
        self.losses.append(-predicted.gather(1, passage[1:, None].to(exact.device)))
        self.divergences.append((exact.exp() * (exact - predicted)).sum(-1))

    def row(self, baseline: Mode) -> list[str]:
        losses, errors = torch.cat(self.losses), torch.tensor(self.errors)
        changes = losses - torch.cat(baseline.losses)
        return [
            f"`{self.name}`",
            f"{errors.mean():.1%}",
            f"{errors.max():.1%}",
            f"{losses.mean().exp():.3f}",
            f"{changes.mean().expm1():+.2%} ± {changes.std() / len(changes) ** 0.5:.2%}",
            f"{torch.cat(self.divergences).mean():.4f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=1024, help="in each passage")
    options, device = parser.parse_args(), default_device()
    try:
        text = passages(options.passages, options.tokens)
    except ValueError as error:
        parser.error(str(error))
    model = LanguageModel(device)
    baseline, *quantized = modes = [Mode(name) for name in ("none", *ATTENTION_QUANTIZATIONS)]
    for passage in text:
        exact = model.predict(passage, baseline.attend)
        baseline.note(passage, exact, exact)
        for mode in quantized:
            mode.note(passage, model.predict(passage, mode.attend), exact)
    print(f"{MODEL}, {len(text)} passages of {options.tokens} tokens, {name_of(device)}\n")
    header = ["Mode", "Mean error", "Worst layer", "Perplexity", "Change", "KL divergence"]
    print(table(header, [mode.row(baseline) for mode in modes]))


if __name__ == "__main__":
    main()
