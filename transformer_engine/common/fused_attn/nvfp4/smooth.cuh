// The first kernel of the pre-pass: the means of Q and K, and the balance between their channels.
#pragma once

#include "fused_attn/nvfp4/kernels.cuh"

namespace te::attn::nvfp4 {

// Approximates (k_variance / q_variance)^(1/4), clamped to [1/16, 16]. This uses that a float's
// bits are nearly its logarithm.
__device__ __forceinline__ float balance_of(float k_variance, float q_variance) {
  constexpr int kMost = 4 << 23;
  const int exponent = static_cast<int>(bits_of(k_variance) - bits_of(q_variance)) >> 2;
  return float_of(bits_of(1.f) + most(least(exponent, kMost), -kMost));
}

// A block takes eight channels of one sequence and KV head. Its warps divide K and the GQA group's
// query heads among them.
template <class T, int kWidth>
__global__ void __launch_bounds__(kSmoothingThreads)
    smooth_kernel(const __grid_constant__ Arguments arguments) {
  constexpr unsigned kParts = kWidth / kSampleChannels;
  __shared__ float k_variance[kSampleChannels];
  const Batch& batch = arguments.batch;
  const Operands& to = arguments.operands;
  const int64_t entry = blockIdx.x / kParts;  // of [sequence, KV head]
  const int col = blockIdx.x % kParts * kSampleChannels;
  const int sequence = blockIdx.x / kParts / arguments.kv_heads;
  const int head = blockIdx.x / kParts % arguments.kv_heads;
  const int plane = batch.keys.packed ? 0 : sequence;
  const Span queries = batch.queries.span(sequence), keys = batch.keys.span(sequence);
  if (queries.length == 0 || keys.length == 0) return;

  const int64_t of_k = entry * kWidth + col, of_q = entry * batch.group * kWidth + col;
  for (int member = threadIdx.x / 32; member <= batch.group; member += kSmoothingThreads / 32) {
    if (member == batch.group) {
      estimate<T>(arguments.k, plane, head, keys, col, to.k_mean + of_k, k_variance);
    } else {
      const int64_t own = of_q + int64_t{member} * kWidth;
      estimate<T>(arguments.q, plane, head * batch.group + member, queries, col, to.q_mean + own,
                  to.q_variance + own);
    }
  }
  __syncthreads();
  if (threadIdx.x >= kSampleChannels) return;
  float sum = 0;
  for (int64_t member = 0; member < batch.group; ++member) {
    sum += to.q_variance[of_q + member * kWidth + threadIdx.x];
  }
  const float balance = balance_of(k_variance[threadIdx.x], multiply(sum, 1.f / batch.group));
  to.balance[of_k + threadIdx.x] = balance;
  to.inverse_balance[of_k + threadIdx.x] = 1.f / balance;
  if (col == 0 && threadIdx.x == 0) to.v_factor[entry] = 0;
}

}  // namespace te::attn::nvfp4
