#!/usr/bin/env bash
# Runs every kernel under compute-sanitizer. Needs a GPU, and what qa/test.sh builds and installs.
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

# These kernels are tested from Python. PyTorch's caching allocator would hide a stray access.
cd "$(dirname "$0")/../tests/pytorch"
for tool in memcheck racecheck synccheck; do
  echo "== $tool, from Python"
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool --kernel-name kns=N2te \
    --error-exitcode 1 python -m pytest -q -k "not graph and not compile" \
    test_{adam_kernel,cross_entropy,grouped_casts,grouped_gemm,packed_experts,prologues,routing_kernels}.py
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool --kernel-name kns=N2te \
    --error-exitcode 1 python -m pytest -q -k "a_small_call or references_bytes or groups_own" \
    test_{attention_scores,nvfp4_options}.py
done
