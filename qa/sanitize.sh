#!/usr/bin/env bash
# Runs every kernel under compute-sanitizer. Needs a GPU and the C++ tests that qa/test.sh builds.
set -euo pipefail
tests=${1:-$(dirname "$0")/../build/core/tests/cpp/test_core}
for tool in memcheck racecheck synccheck initcheck; do
  echo "== $tool"
  # Only our kernels: cuBLASLt's are not ours to judge, and they dominate the time.
  filter=(--kernel-name regex=_ZN2te)
  # initcheck must see every write, cuBLASLt's included, so it takes the casts alone.
  [ $tool = initcheck ] && cases='Cast.TheGpu*' || cases='*Gpu*'
  compute-sanitizer --tool $tool --error-exitcode 1 "${filter[@]}" \
    "$tests" --gtest_filter="$cases" --gtest_brief=1
done
