"""The command line."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m transformer_engine")
    commands = parser.add_subparsers(dest="command", required=True)
    info = commands.add_parser("info", help="show cards, versions and the path of each recipe")
    info.add_argument("--json", action="store_true", help="print JSON, for a bug report")
    selftest = commands.add_parser("selftest", help="check every path against the reference")
    selftest.add_argument("--device", help="only this device (default: the CPU and every GPU)")
    bench = commands.add_parser("bench", help="time a linear layer beside PyTorch's")
    bench.add_argument("--device", help="default: the GPU if there is one, else the CPU")
    bench.add_argument(
        "--shape",
        type=_positive,
        nargs=3,
        metavar=("ROWS", "IN", "OUT"),
        help="default: 16384 4096 14336 on a GPU, 2048 1024 1024 on a CPU",
    )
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
