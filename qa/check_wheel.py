"""Lists a wheel's cubins, and refuses it as a release unless it is whole.

It must be small enough, hold the three binaries, and have every kernel for every target: a wheel
with only some of SM120's would install, and fail in the middle of a user's run. Spills are
only noted, since CUDA 12's compiler has some.
"""

from __future__ import annotations

import argparse
import fnmatch
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from build_tools import archs
from qa import check_sass

MOST_BYTES = 60_000_000
# The core, its binding and XLA's handlers, on Linux or on Windows.
BINARIES = ("*transformer_engine.*", "_core.*-*", "xla_ffi.*")
# By the major release of the CUDA that built the wheel. CUDA 12 has no 110f.
TARGETS = {12: archs.all_targets((12, 9)), 13: archs.all_targets((13, 0))}


def problems(wheel: Path, cuda: int = 13) -> Iterator[str]:
    size = wheel.stat().st_size
    print(f"{wheel.name}: {size / 1e6:.1f} MB")
    if size > MOST_BYTES:
        yield f"the wheel is above {MOST_BYTES / 1e6:.0f} MB"
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        binaries = [name for name in archive.namelist() if name.endswith((".so", ".dll", ".pyd"))]
        found = [fnmatch.filter(binaries, f"transformer_engine/common/{name}") for name in BINARIES]
        for name, files in zip(BINARIES, found, strict=True):
            if len(files) != 1:
                yield f"the wheel holds {len(files)} files like {name}; expected one"
        for core in found[0]:
            library = Path(archive.extract(core, folder))
            yield from check_sass.problems(library, TARGETS[cuda], may_spill=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument(
        "--cuda", type=int, choices=TARGETS, default=13, help="what built it; default: 13"
    )
    options = parser.parse_args()
    wheel = options.wheel
    if not zipfile.is_zipfile(wheel):
        parser.error(f"{wheel} is not a wheel")
    return check_sass.conclude(wheel, list(problems(wheel, options.cuda)))


if __name__ == "__main__":
    sys.exit(main())
