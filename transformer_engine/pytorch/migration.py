"""Opens modules that an earlier release pickled whole.

    model = torch.load(path, weights_only=False, pickle_module=te.migration)

As with any pickle, loading runs code from the file: open only files that you trust.
"""

from __future__ import annotations

import pickle
from typing import IO, Any

_PREFIX = "transformer_engine.pytorch."
# What the first release's pickles name, and where it is now.
_RENAMES = {
    "backends.interface.AmaxHistory": "quant.interface.AmaxHistory",
    "kernels.delayed.DelayedState": "quant.delayed.state.DelayedState",
    "state.current.WeightInit": "runtime.state.WeightInit",
}


class Unpickler(pickle.Unpickler):
    """Finds each class and function at its present path."""

    def find_class(self, module: str, name: str) -> Any:
        if renamed := _RENAMES.get(f"{module}.{name}".removeprefix(_PREFIX)):
            module, _, name = (_PREFIX + renamed).rpartition(".")
        return super().find_class(module, name)


def load(file: IO[bytes], **options: Any) -> Any:
    """Replaces `pickle.load`."""
    return Unpickler(file, **options).load()
