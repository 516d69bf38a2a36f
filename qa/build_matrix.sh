#!/usr/bin/env bash
# Builds the core in the forms that the test run does not. Needs nvcc, but no GPU.
# Arguments pick among: host rollback all sm120 (default: each of them).
set -euo pipefail
source "$(dirname "$0")/install.sh"
enter_environment
python -m pip install --quiet "cmake>=3.24" ninja

build() {
  local folder=build/matrix/$1
  shift
  cmake -S . -B "$folder" -G Ninja "$@" >/dev/null
  cmake --build "$folder" | tail -n 20
  library=$folder/transformer_engine/common/libtransformer_engine.so
}

build_and_test_on_host() {
  build "$@" -DNVTE_BUILD_TESTS=ON
  ctest --test-dir "build/matrix/$1" --output-on-failure --no-tests=error | tail -n 20
}

for form in ${*:-host rollback all sm120}; do
  echo "== $form"
  case $form in
    host) build_and_test_on_host host ;;
    rollback) build_and_test_on_host rollback -DNVTE_DISABLE_NATIVE_BLOCK_SCALING=ON ;;
    all)
      build all "-DNVTE_CUDA_ARCHS=80;89;90a;100a;120a;121a"
      python qa/check_sass.py "$library" --exactly 80 89 90a 100a 120a 121a
      ;;
    sm120)
      build sm120 -DNVTE_CUDA_ARCHS=120a
      python qa/check_sass.py "$library" --exactly 120a
      ;;
    *) echo "unknown form '$form'; expected host, rollback, all or sm120" >&2 && exit 2 ;;
  esac
done
