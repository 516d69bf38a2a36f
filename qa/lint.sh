#!/usr/bin/env bash
# ruff and clang-format on all code, mypy on the source.
set -euo pipefail
source "$(dirname "$0")/install.sh"
enter_environment
python -m pip install --quiet -r qa/requirements.txt

ruff check .
ruff format --check .
git ls-files -z '*.c' '*.cpp' '*.cu' '*.cuh' '*.h' | xargs -0 clang-format --dry-run --Werror
mypy
mypy examples/train_lm
mypy examples/fine_tune
