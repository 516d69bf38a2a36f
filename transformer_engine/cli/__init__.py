"""The command line."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from transformer_engine.common.recipe import RECIPE_NAMES

_RECIPES = {name.lower().replace(" ", "-"): name for name in RECIPE_NAMES.values()}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _recipe(text: str) -> str:
    if text.lower() not in _RECIPES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_RECIPES)}")
    return _RECIPES[text.lower()]


def _fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 <= fraction <= 1:
            return fraction
    raise argparse.ArgumentTypeError(f"{text!r} is not a fraction, such as 0.15 or 15%")


def _add_report_arguments(report: argparse.ArgumentParser) -> None:
    add = report.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("--text", type=Path, metavar="FILE", help="default: from Python's language reference")
    add("--tokens", type=_positive, default=256, metavar="N", help="at most; default: 256")
    add(
        "--recipes",
        type=_recipe,
        nargs="+",
        default=["MXFP8", "NVFP4"],
        metavar="RECIPE",
        help=f"among {', '.join(_RECIPES)}; default: the first two",
    )
    add("--budget", type=_fraction, metavar="ERROR", help="list the layers with a larger error")
    add("--forward-only", action="store_true", help="the budget leaves the gradients out")
    add("--json", type=Path, metavar="FILE", help="write the figures there")
    add("--html", type=Path, metavar="FILE", help="write a page with a heat map there")
    add("--device", help="default: the GPU if there is one, else the CPU")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m transformer_engine")
    commands = parser.add_subparsers(dest="command", required=True)
    info = commands.add_parser("info", help="show GPUs, versions and the path of each recipe")
    info.add_argument("--json", action="store_true", help="print JSON, for a bug report")
    selftest = commands.add_parser("selftest", help="check every path against the reference")
    selftest.add_argument("--device", help="only this device (default: the CPU and every GPU)")
    bench = commands.add_parser("bench", help="time a layer and a model beside PyTorch's")
    bench.add_argument("--device", help="default: the GPU if there is one, else the CPU")
    bench.add_argument(
        "--shape",
        type=_positive,
        nargs=3,
        metavar=("ROWS", "IN", "OUT"),
        help="only a linear layer; default: 16384 4096 14336 on a GPU, 2048 1024 1024 on a CPU",
    )
    bench.add_argument(
        "--stack",
        type=_positive,
        nargs=3,
        metavar=("LAYERS", "SEQUENCES", "TOKENS"),
        help="only a stack of Llama's layers; default: 4 4 4096 on a GPU, none on a CPU",
    )
    report = commands.add_parser("report", help="show which layers of a model bear which recipe")
    _add_report_arguments(report)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if find_spec("torch") is None:
        parser.error("this command needs PyTorch: pip install torch")
    if getattr(options, "device", None) is not None:
        from transformer_engine.pytorch.module.base import resolve_device

        try:
            options.device = resolve_device(options.device)
        except ValueError as error:
            parser.error(f"--{error}")
        if options.device.type not in ("cpu", "cuda"):
            parser.error(f"--device is {options.device}; expected cpu or cuda")
    status: int = import_module(f"{__name__}.{options.command}").run(options)
    return status
