#!/usr/bin/env bash
# Builds and tests the core in the forms that the test run does not, and reads their machine code.
# Needs nvcc, but no GPU. Arguments pick among CMake's presets host, rollback, all and sm120.
# The preset aarch64 runs only if named, and needs g++-aarch64-linux-gnu, qemu-user and googletest.
set -euo pipefail
source "$(dirname "$0")/install.sh"
enter_environment
python -m pip install --quiet "cmake>=3.24" ninja

for preset in ${*:-host rollback all sm120}; do
  echo "== $preset"
  configured=$(cmake --preset "$preset")
  cmake --build --preset "$preset" | tail -n 20
  ctest --preset "$preset" --parallel 2 | grep -v Skipped | tail -n 20
  library=build/$preset/transformer_engine/common/libtransformer_engine.so
  case $preset in
    all | sm120)
      # Which targets these are depends on the compiler.
      read -ra targets < <(sed -n 's/^-- CUDA targets: //p' <<<"$configured" | tr ';' ' ')
      python -m qa.check_sass "$library" --exactly "${targets[@]}"
      ;;
  esac
done
