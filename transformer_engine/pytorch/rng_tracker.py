"""Named random streams, so that ranks can agree on some draws and differ on others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Generator, Tensor

from transformer_engine.common.arguments import check_count
from transformer_engine.pytorch.quantization import default_device
from transformer_engine.pytorch.runtime.checkpoints import TRACKERS, pin_checkpoints

_ALL_STATES: dict[str, Generator] = {}


def get_all_rng_states() -> dict[str, Generator]:
    """The trackers' generators by name, for a CUDA graph to register. The newest of a name wins."""
    return dict(_ALL_STATES)


@torch.compiler.disable
def _skip_draws(count: int, device: torch.device) -> None:
    for _ in range(count):
        torch.rand(1, dtype=torch.float32, device=device)


@contextlib.contextmanager
def staggered(rank: int, ranks: int, device: torch.device) -> Iterator[None]:
    """Draws inside start at another place of the default stream on each rank.

    All ranks end at the same place. Unlike a new seed, this works in a CUDA graph.
    """
    _skip_draws(rank, device)
    yield
    _skip_draws(ranks - 1 - rank, device)


class CudaRNGStatesTracker:
    """Holds named streams, and lends one to the device's default generator inside `fork`.

    The device is the current GPU if there is one, else the CPU, unless `device` says otherwise.
    """

    def __init__(self, device: torch.device | str | None = None) -> None:
        self._device = None if device is None else torch.device(device)
        self.states_: dict[str, Generator] = {}
        self.seeds_: set[int] = set()
        # The CPU's default generator cannot share a state. It holds a copy of this one's.
        self._lent = Generator()
        TRACKERS.add(self)

    def reset(self) -> None:
        """Forgets every stream."""
        self._replace({})
        self.seeds_ = set()

    def add(self, name: str, seed: int) -> None:
        """Starts a stream. Each needs a name and a seed of its own."""
        seed = check_count("seed", seed, minimum=-(2**63))
        if name in self.states_:
            raise ValueError(f"name {name!r} is already a stream of this tracker")
        if seed in self.seeds_:
            raise ValueError(f"seed {seed} already starts another stream of this tracker")
        self._replace(self.states_ | {name: self._new_generator().manual_seed(seed)})
        self.seeds_.add(seed)

    def get_states(self) -> dict[str, Tensor | Generator]:
        """Where each stream stands; during a graph capture, which hides that, the generators."""
        return {**self.states_, **self.positions()}

    def positions(self) -> dict[str, Tensor]:
        """Each stream's state, or nothing during a graph capture."""
        on_gpu = any(stream.device.type == "cuda" for stream in self.states_.values())
        if on_gpu and torch.cuda.is_current_stream_capturing():
            return {}
        return {name: self._holder(stream).get_state() for name, stream in self.states_.items()}

    def move_to(self, positions: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Moves the streams that still exist, and returns where they stood."""
        before = self.positions()
        for name in before.keys() & positions.keys():
            self._holder(self.states_[name]).set_state(positions[name])
        return before

    def set_states(self, states: Mapping[str, Tensor | Generator]) -> None:
        """Returns to `states`. Generators stay the same objects, which graphs have registered."""
        streams = {name: self.states_.get(name) or self._new_generator() for name in states}
        for name, state in states.items():
            if state is not streams[name]:
                contents = state.get_state() if isinstance(state, Generator) else state.cpu()
                self._holder(streams[name]).set_state(contents)
        self._replace(streams)

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Draws inside come from the named stream, and leave the default one where it was."""
        if name not in self.states_:
            raise ValueError(f"name is {name!r}; the streams added so far are {list(self.states_)}")
        pin_checkpoints()  # so that they note where the streams stand before this draws
        outer = self._switch_to(self.states_[name])
        try:
            yield
        finally:
            self._switch_to(outer)

    def _switch_to(self, stream: Generator) -> Generator:
        if stream.device.type == "cuda":
            default = torch.cuda.default_generators[stream.device.index]
            outer = default.graphsafe_get_state()
            default.graphsafe_set_state(stream)
            return outer
        outer, self._lent = self._lent, stream
        outer.set_state(torch.get_rng_state())
        torch.set_rng_state(stream.get_state())
        return outer

    def _holder(self, stream: Generator) -> Generator:
        return torch.default_generator if stream is self._lent else stream

    def _new_generator(self) -> Generator:
        # Allocating starts CUDA, and gives "cuda" its index.
        return Generator(torch.empty(0, device=self._device or default_device()).device)

    def _replace(self, streams: dict[str, Generator]) -> None:
        for name, stream in self.states_.items():
            if _ALL_STATES.get(name) is stream:
                del _ALL_STATES[name]
        self.states_ = streams
        _ALL_STATES.update(streams)
