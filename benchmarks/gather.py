"""The bytes that a rank hands to torch.distributed for one gathered copy."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_engine.pytorch as te
from transformer_engine.cli.common import table
from transformer_engine.pytorch.distributed import gather_along_first_dim

RANKS, SHARD = 2, (1024, 1024)


class _Counter(TorchDispatchMode):
    """Sees every collective, so the ranks' sizes and amaxes count too."""

    sent = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.c10d._allgather_base_.default:
            self.sent += args[1].nbytes
        elif func is torch.ops.c10d.allreduce_.default:
            self.sent += sum(tensor.nbytes for tensor in args[0])
        elif func.namespace == "c10d":
            raise NotImplementedError(f"cannot count the bytes of {func}")
        return func(*args, **(kwargs or {}))


def count(device: torch.device) -> dict[str, list[int]]:
    """By format, for the row copy and the column copy. All ranks call this."""
    e4m3 = te.DType.kFloat8E4M3
    quantizers = {
        "BF16": None,
        "FP8": te.Float8CurrentScalingQuantizer(e4m3),
        "block FP8": te.Float8BlockQuantizer(
            e4m3, rowwise=True, columnwise=True, block_scaling_dim=1
        ),
        "MXFP8": te.MXFP8Quantizer(e4m3),
        "NVFP4": te.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True),
    }
    x = torch.randn(SHARD, dtype=torch.bfloat16, device=device)
    sent: dict[str, list[int]] = {name: [] for name in quantizers}
    for name, quantizer in quantizers.items():
        for columnwise in (False, True):
            if quantizer is not None:
                quantizer.set_usage(rowwise=not columnwise, columnwise=columnwise)
                quantizer.optimize_for_gemm = True
            with _Counter() as counter:
                gather_along_first_dim(x, None, quantizer=quantizer)
            sent[name].append(counter.sent)
    return sent


def _rank(rank: int, folder: Path, device: torch.device) -> None:
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=RANKS)
    sent = count(device)
    if rank == 0:
        torch.save(sent, folder / "sent")
    dist.destroy_process_group()


def bytes_sent(device: torch.device) -> str:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (Path(folder), device), RANKS)  # type: ignore[attr-defined]
        sent = torch.load(Path(folder, "sent"))
    rows = [
        (name, f"{row:,}", f"{col:,}", f"{max(row, col) / sent['BF16'][0]:.3f}x")
        for name, (row, col) in sent.items()
    ]
    return table(
        (f"a shard of {SHARD[0]} x {SHARD[1]}", "row copy", "column copy", "of BF16"), rows
    )
