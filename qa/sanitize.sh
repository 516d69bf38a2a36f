#!/usr/bin/env bash
# Runs every kernel under compute-sanitizer. Needs a GPU and the C++ tests that qa/test.sh builds.
set -euo pipefail
tests=${1:-$(dirname "$0")/../build/core/tests/cpp/test_core}
for tool in memcheck racecheck synccheck initcheck; do
  echo "== $tool"
  # initcheck leaves out the GEMMs: what cuBLASLt does with its workspace is not ours to judge.
  [ $tool = initcheck ] && cases='*.TheGpu*' || cases='*Gpu*'
  # racecheck reports hazards inside cuBLASLt's own kernels that split K.
  [ $tool = racecheck ] && only=(--kernel-name-exclude kns=nvjet) || only=()
  compute-sanitizer --tool $tool "${only[@]}" --error-exitcode 1 "$tests" \
    --gtest_filter="$cases" --gtest_brief=1
done
