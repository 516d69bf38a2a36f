// Merges the attention results for disjoint sets of keys by their log-sum-exps, in a fixed order.
#pragma once

#include "fused_attn/decode/arguments.cuh"
#include "fused_attn/softmax.cuh"
#include "runtime/launch.cuh"

namespace te::attn::decode {

// Merges part_at(i) for i = first, first + step, ... below `end`. A part with no keys has an output
// of zeros and a log-sum-exp of -infinity.
template <class PartAt>
__device__ __forceinline__ Part merge(int first, int end, int step, const PartAt& part_at) {
  float maximum = -kFloatMax, total = 0;
  float4 sum{};
#pragma unroll 4
  for (int i = first; i < end; i += step) {
    const auto [out, lse] = part_at(i);
    const float raised = fmaxf(maximum, lse);
    const float kept = exp2_fast((maximum - raised) * kLog2E);
    const float weight = exp2_fast((lse - raised) * kLog2E);
    sum = {sum.x * kept + out.x * weight, sum.y * kept + out.y * weight,
           sum.z * kept + out.z * weight, sum.w * kept + out.w * weight};
    total = total * kept + weight;
    maximum = raised;
  }
  const float share = total == 0 ? 0 : __fdividef(1, total);
  return {{sum.x * share, sum.y * share, sum.z * share, sum.w * share}, maximum + __logf(total)};
}

constexpr int kMergeWarps = 16, kMergeCols = 128;

// A block merges kMergeCols columns of one row. Its warps divide the splits among them, so that all
// the loads from L2 are in flight at once.
template <class T>
__global__ void __launch_bounds__(32 * kMergeWarps)
    merge_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ Part of_warps[kMergeWarps][32];
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, lane = lane_index();
  const int width = arguments.out.width;
  const int col = blockIdx.y * kMergeCols + 4 * lane;
  const unsigned head = blockIdx.x / arguments.queries.longest;
  const Place place{int(head / arguments.heads), int(head % arguments.heads),
                    int(blockIdx.x % arguments.queries.longest)};
  const int64_t first = arguments.first_part(place);
  const Span span = arguments.queries.span(place.sequence);
  const bool malformed = arguments.has_malformed_length(place.sequence);
  wait_for_previous_kernel();
  of_warps[warp][lane] = merge(warp, col < width ? arguments.splits : 0, warps, [&](int i) {
    const float* const out = arguments.part_outs + (first + i) * width + col;
    return Part{*reinterpret_cast<const float4*>(out), arguments.part_lses[first + i]};
  });
  __syncthreads();
  if (warp > 0 || col >= width) return;
  arguments.write<T>(place, span, malformed, col,
                     merge(0, warps, 1, [&](int i) { return of_warps[i][lane]; }));
}

}  // namespace te::attn::decode
