"""The core's update of delayed scales."""

from __future__ import annotations

from collections.abc import Sequence

from transformer_engine.common.library import core
from transformer_engine.pytorch.quant.interface import AmaxHistory
from transformer_engine.pytorch.quant.native.fields import enter


def update_scales(histories: Sequence[AmaxHistory], most_recent: bool, target: float) -> None:
    fields = [
        (scale.data_ptr(), amax.data_ptr(), past.data_ptr(), scale.numel())
        for scale, amax, past in histories
    ]
    steps, index = histories[0].past.shape[1], histories[0].past.get_device()
    core.update_delayed_scales(fields, steps, most_recent, target, index, enter(index))
