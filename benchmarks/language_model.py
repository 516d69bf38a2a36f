"""A small trained model and some text, for judging what an approximation of attention costs.

The model is Hugging Face's SmolLM2-135M-Instruct (Apache 2.0), which transformers downloads. The
text is the language reference that ships with Python.
"""

from __future__ import annotations

import importlib
import pydoc_data.topics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Causal attention of q, k and v, which are [1, tokens, heads, 64].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def passages(count: int, tokens: int, model: str = MODEL) -> Tensor:
    """[count, tokens], evenly spread over the text."""
    tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(model)
    text = " ".join(" ".join(dict.fromkeys(pydoc_data.topics.topics.values())).split())
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if count < 1 or tokens < 2 or count * tokens > len(ids):
        raise ValueError(f"the text's {len(ids)} tokens do not make {count} passages of {tokens}")
    return ids.unfold(0, tokens, len(ids) // count)[:count]


class LanguageModel:
    """In FP32 on a CPU, and in BF16 on a GPU."""

    def __init__(self, device: torch.device) -> None:
        transformers = importlib.import_module("transformers")
        transformers.AttentionInterface.register("judged", self._attention)
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=dtype, attn_implementation="judged"
        ).to(device)

    @staticmethod
    def _attention(_: object, *inputs: Tensor, attend: Attend, **__: Any) -> tuple[Tensor, None]:
        return attend(*(x.transpose(1, 2) for x in inputs[:3])), None

    @torch.no_grad()
    def predict(self, passage: Tensor, attend: Attend) -> Tensor:
        """The log-probabilities [tokens - 1, vocabulary] of the tokens after the first."""
        ids = passage[None].to(self._model.device)
        logits: Tensor = self._model(ids, use_cache=False, attend=attend).logits
        return logits[0, :-1].float().log_softmax(-1)
