#!/usr/bin/env bash
# Builds and tests the core in the forms that the test run does not, and reads their machine code.
# Needs nvcc, but no GPU. Arguments pick among CMake's presets host, rollback, all and sm120.
set -euo pipefail
source "$(dirname "$0")/install.sh"
enter_environment
python -m pip install --quiet "cmake>=3.24" ninja

for preset in ${*:-host rollback all sm120}; do
  echo "== $preset"
  cmake --preset "$preset" --log-level=WARNING
  cmake --build --preset "$preset" | tail -n 20
  ctest --preset "$preset" --parallel 2 | grep -v Skipped | tail -n 20
  library=build/$preset/transformer_engine/common/libtransformer_engine.so
  case $preset in
    all) python -m qa.check_sass "$library" --exactly 80 89 90a 100a 120a 121a ;;
    sm120) python -m qa.check_sass "$library" --exactly 120a ;;
  esac
done
