"""Runs layers forward and backward at seeded shapes, under every recipe and precision, on a GPU.

cuBLASLt's choice of kernel depends on the shape, so a refusal or a fault can hide at one row count.
The "exact" precision is held against unquantized GEMMs, and the other precisions against it. Each
process needs up to 8 GiB of GPU memory.
"""

from __future__ import annotations

import argparse
import itertools
import math
import multiprocessing
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from transformer_engine.common import recipe as recipes
from transformer_engine.common.recipe import Recipe

RECIPES: dict[str, Recipe] = {
    "mxfp8": recipes.MXFP8BlockScaling(),
    "nvfp4": recipes.NVFP4BlockScaling(),
    "current": recipes.Float8CurrentScaling(),
    "block": recipes.Float8BlockScaling(),
    "delayed": recipes.DelayedScaling(),
}
# Input and output widths of adapters, small models and mid-sized ones.
WIDTHS = [(16, 4096), (4096, 16), (64, 64), (128, 128), (256, 256), (576, 192), (768, 768)]
WIDTHS += [(1024, 128), (2048, 512), (4096, 1024)]
RESULTS = ("y", "dx", "dw")


class Case(NamedTuple):
    kind: str  # "linear", "grouped" or "jax"
    m: int
    k: int
    n: int
    dtype: str
    seed: int


def draw_cases(count: int, seed: int = 0) -> list[Case]:
    """Of every 50 cases, 41 are for Linear, 7 for GroupedLinear and 2 for JAX."""
    dice, cases = random.Random(seed), []
    for number in range(count):
        m = dice.randint(1, 40000)
        if dice.random() < 0.3:
            m = dice.choice([2 ** dice.randint(4, 16), dice.randint(1, 600)])
        k, n = dice.choice(WIDTHS)
        if dice.random() < 0.4:
            k, n = (round(2 ** dice.uniform(3, 12)) for _ in range(2))
        kind = "jax" if number % 25 == 24 else "grouped" if number % 50 % 7 == 1 else "linear"
        dtype = dice.choice(["bfloat16", "bfloat16", "bfloat16", "float16", "float32"])
        cases.append(Case(kind, m, k, n, dtype, dice.getrandbits(31)))
    return cases


# (recipe or None, precision) -> y, dx and dw in FP32
Step = Callable[[Recipe | None, str], Sequence[Any]]


def _pytorch_step(case: Case) -> Step:
    import torch

    import transformer_engine.pytorch as te

    torch.cuda.empty_cache()  # other processes may need what the last case left
    torch.manual_seed(case.seed)
    dtype, dice = getattr(torch, case.dtype), random.Random(case.seed)
    experts = dice.randint(2, 6) if case.kind == "grouped" else 1
    ends = [0, *sorted(dice.randint(0, case.m) for _ in range(experts - 1)), case.m]
    splits = [end - start for start, end in itertools.pairwise(ends)]
    x, w, dy = (
        torch.randn(shape, dtype=dtype, device="cuda")
        for shape in ((case.m, case.k), (experts, case.n, case.k), (case.m, case.n))
    )

    def unquantized() -> list[torch.Tensor]:
        parts = list(zip(x.float().split(splits), w.float(), dy.float().split(splits), strict=True))
        y = torch.cat([a @ b.T for a, b, _ in parts])
        dx = torch.cat([g @ b for _, b, g in parts])
        return [y, dx, torch.stack([g.T @ a for a, _, g in parts])]

    def step(recipe: Recipe | None, precision: str) -> list[torch.Tensor]:
        if recipe is None:
            return unquantized()
        options: dict[str, Any] = {"bias": False, "params_dtype": dtype, "device": "cuda"}
        layer: torch.nn.Module
        if case.kind == "grouped":
            layer, extra = te.GroupedLinear(experts, case.k, case.n, **options), [splits]
        else:
            layer, extra = te.Linear(case.k, case.n, **options), []
        weights = [weight for weight in layer.parameters() if weight.dim() == 2]
        for weight, values in zip(weights, w, strict=True):
            weight.data.copy_(values)
        torch.manual_seed(case.seed)  # for stochastic rounding
        te.set_matmul_precision(precision)
        with te.autocast(recipe=recipe):
            y = layer(x.requires_grad_(), *extra)
        dx, *dw = torch.autograd.grad(y, [x, *weights], dy)
        return [y.detach().float(), dx.float(), torch.stack(dw).float()]

    return step


def _jax_step(case: Case) -> Step:
    import jax
    import jax.numpy as jnp

    from transformer_engine.jax import dense
    from transformer_engine.jax.quantize import QuantizerFactory

    key, *keys = jax.random.split(jax.random.key(case.seed), 4)
    shapes = (case.m, case.k), (case.k, case.n), (case.m, case.n)
    arrays = [jax.random.normal(*each, case.dtype) for each in zip(keys, shapes, strict=True)]

    def step(recipe: Recipe | None, precision: str) -> list[jax.Array]:
        def layer(x: jax.Array, w: jax.Array) -> jax.Array:
            if recipe is None:
                return jnp.matmul(x, w)
            quantizers = QuantizerFactory.create_set(recipe, key=key, precision=precision)
            return dense(x, w, None, ((-1,), (0,)), quantizer_set=quantizers)

        def passes(x: jax.Array, w: jax.Array, dy: jax.Array) -> list[jax.Array]:
            y, pullback = jax.vjp(layer, x, w)
            return [each.astype(jnp.float32) for each in (y, *pullback(dy))]

        return list(jax.jit(passes)(*arrays))

    return step


def _misses(case: Case, got: Sequence[Any], known: Sequence[Any], limit: float) -> Iterator[str]:
    size = math.sqrt(case.m * case.k * case.n)  # the expected norm of each result
    for name, ours, theirs in zip(RESULTS, got, known, strict=True):
        error = float(((ours - theirs) ** 2).sum()) ** 0.5 / size
        if not error <= limit:
            yield f"{name} is off by {error:.2%}"


def check(case: Case) -> list[str]:
    """What is wrong at this shape."""
    step = _jax_step(case) if case.kind == "jax" else _pytorch_step(case)
    unquantized, problems = step(None, "default"), []
    for name, recipe in RECIPES.items():
        if case.kind == "jax" and name == "delayed":  # the JAX front end has no delayed scaling
            continue
        try:
            exact = step(recipe, "exact")
            found = list(_misses(case, exact, unquantized, 0.3 if name == "nvfp4" else 0.1))
            for precision in ("default", "fast"):
                # Rounding to BF16 gives 0.2%. Fast accumulation keeps fewer bits the longer the
                # sum, and "fast" NVFP4 rounds its operands again.
                limit = 0.005 if precision == "default" else 0.06 if name == "nvfp4" else 0.03
                misses = _misses(case, step(recipe, precision), exact, limit)
                found += [f"at {precision} precision, {miss}" for miss in misses]
        except (RuntimeError, ValueError) as error:
            found = [str(error)]
        problems += [f"{case}, {name}: {problem}" for problem in found]
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 8))
    both = ["pytorch", "jax"]
    parser.add_argument("--front-ends", nargs="+", choices=both, default=both)
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the processes share one GPU
    cases, failed = draw_cases(options.shapes, options.seed), 0
    tried = 0
    for front_end in options.front_ends:  # each in new processes, since JAX never frees its memory
        chosen = [case for case in cases if (case.kind == "jax") == (front_end == "jax")]
        tried += len(chosen)
        with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
            for problems in pool.map(check, chosen):
                failed += bool(problems)
                for problem in problems:
                    print(problem, flush=True)
        print(f"{front_end}: {len(chosen)} shapes done", flush=True)
    print(f"{tried - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
