"""Cut the text into training and validation windows. A token is a byte."""

from collections.abc import Iterator

import torch

from files import Text
from options import RANK, RANKS, Config, InputError

MIN_WINDOWS_PER_SEGMENT = 10  # So that validation takes at most a tenth of the text.


class Corpus:
    """The text on the device, served as batches of `context + 1` bytes: inputs and next bytes.

    The text is cut into equal segments and the last window of each is held out. Validation thus
    samples the whole text, and a training window, which stays inside one segment, never meets it:

        | training ......... | validation | training ......... | validation | ...
    """

    def __init__(self, text: Text, config: Config, device: torch.device) -> None:
        size = len(text.content)
        window = config.context + 1
        bytes_per_validation_batch = config.batch * window * MIN_WINDOWS_PER_SEGMENT
        validation_batches = min(config.validation_batches, size // bytes_per_validation_batch)
        if validation_batches == 0:
            raise InputError(
                "--max-bytes" if text.truncated else "--data",
                f"{size:,} bytes of text is too short: --batch {config.batch} and --context "
                f"{config.context} need {bytes_per_validation_batch:,}",
            )

        segments = validation_batches * config.batch
        segment_size = size // segments
        training_size = segment_size - window
        segment_starts = torch.arange(segments) * segment_size
        validation_starts = (segment_starts + training_size).view(-1, config.batch)

        # Stochastic rounding draws from the default generator, so batches need their own to be
        # the same in every precision. Drawing all of them now spares each step a copy to the GPU.
        generator = torch.Generator().manual_seed(config.seed)
        shape = (config.steps, config.batch)
        segment = torch.randint(segments, shape, generator=generator)
        offset = torch.randint(training_size - window + 1, shape, generator=generator)

        self.training_bytes = segments * training_size
        self.validation_tokens = segments * config.context
        self._text = torch.frombuffer(text.content, dtype=torch.uint8).to(device)
        self._window = torch.arange(window, device=device)
        self._training_starts = (segment_starts[segment] + offset).to(device)
        self._validation_starts = validation_starts.to(device)

    def training_batch(self, step: int) -> torch.Tensor:
        return self._gather(self._training_starts[step])

    def validation_batches(self) -> Iterator[torch.Tensor]:
        return map(self._gather, self._validation_starts)

    def _gather(self, starts: torch.Tensor) -> torch.Tensor:
        own = starts[RANK::RANKS]
        return self._text[own[:, None] + self._window].long()  # [batch / ranks, context + 1]
