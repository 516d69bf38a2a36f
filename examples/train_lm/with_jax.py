"""Train a small byte-level language model with Flax and optax, in several precisions."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import transformer_engine.jax as te
from files import read_text
from options import InputError
from transformer_engine.common import recipe

RECIPES = {
    "bf16": None,
    "fp8": recipe.Float8CurrentScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(),
}
VOCABULARY, HEAD_SIZE, MAX_BYTES = 256, 32, 2**24
HELD_OUT, VALIDATION_BATCHES = 10, 32  # every tenth window is for validation


class Model(nn.Module):
    """FP32 parameters and BF16 activations. The embedding and the head are never quantized."""

    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(VOCABULARY, self.width)(tokens).astype(jnp.bfloat16)
        for _ in range(self.layers):
            x = te.flax.TransformerLayer(
                self.width,
                3 * self.width,
                self.width // HEAD_SIZE,
                layernorm_type="rmsnorm",
                hidden_dropout=0,
                attention_dropout=0,
                mlp_activations=("silu", "linear"),
                enable_relative_embedding=False,
                enable_rotary_pos_emb=True,
            )(x)
        return nn.Dense(VOCABULARY)(te.flax.LayerNorm(layernorm_type="rmsnorm")(x))


def draw_batches(options: argparse.Namespace) -> list[Any]:
    """For training and for validation: [batches, batch, context + 1] bytes each."""
    text = np.frombuffer(read_text(options.data, MAX_BYTES).content, np.uint8)
    size = options.context + 1
    windows = text[: len(text) // size * size].reshape(-1, size)
    if len(windows) < HELD_OUT * options.batch:
        needed = HELD_OUT * options.batch * size
        raise InputError("--data", f"{len(text):,} bytes of text is too short; give {needed:,}")
    held = np.arange(len(windows)) % HELD_OUT == 0
    generator = np.random.default_rng(0)
    return [
        generator.choice(part, (count, options.batch))
        for part, count in ((windows[~held], options.steps), (windows[held], VALIDATION_BATCHES))
    ]


def train(name: str, model: Model, params: Any, training: Any, validation: Any) -> None:
    steps = len(training)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(optax.warmup_cosine_decay_schedule(1e-4, 3e-3, steps // 10, steps, 3e-4)),
    )

    def loss_of(params: Any, batch: Array, key: Array) -> Any:
        with te.autocast(RECIPES[name] is not None, RECIPES[name]):
            # NVFP4 rounds gradients stochastically, with keys that Flax derives from this one.
            logits = model.apply(params, batch[:, :-1], rngs={"sr_rng": key})
        labels = batch[:, 1:].astype(jnp.int32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(params: Any, state: Any, batch: Array, number: int) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(params, batch, jax.random.key(number))
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    begin, state = time.perf_counter(), jax.jit(optimizer.init)(params)
    for number, batch in enumerate(training, 1):
        params, state, loss = step(params, state, batch, number)
        if number % max(steps // 4, 1) == 0:
            print(f"{name:6} step {number:5}  loss {loss:.3f}", flush=True)
    evaluate = jax.jit(loss_of)
    loss = np.mean([evaluate(params, batch, jax.random.key(0)) for batch in validation])
    print(f"{name:6} validation loss {loss:.3f} after {time.perf_counter() - begin:.0f} s\n")


def multiple_of(step: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) == 0 or int(text) % step:
            raise argparse.ArgumentTypeError(f"{text!r} is not a positive multiple of {step}")
        return int(text)

    return parse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a file or folder (default: Python's library)")
    parser.add_argument("--precisions", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--width", type=multiple_of(HEAD_SIZE), default=128)
    for flag, default in (("--layers", 2), ("--context", 32), ("--batch", 16), ("--steps", 320)):
        parser.add_argument(flag, type=multiple_of(1), default=default)
    options = parser.parse_args()
    try:
        training, validation = draw_batches(options)
    except InputError as error:
        parser.error(str(error))

    model = Model(options.width, options.layers)
    params = nn.unbox(jax.jit(model.init)(jax.random.key(0), training[0, :, :-1]))
    for name in options.precisions:
        train(name, model, params, training, validation)


if __name__ == "__main__":
    main()
