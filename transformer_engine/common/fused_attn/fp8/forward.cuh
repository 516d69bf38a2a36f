// The FP8 forward kernel, which takes its steps as sm90/steps.cuh says. The pre-pass has laid the
// tiles out, so they are plain bulk copies.
#pragma once

#include "fused_attn/fp8/softmax.cuh"
#include "fused_attn/sm90/steps.cuh"

namespace te::attn::fp8 {

using namespace sm90;

template <class T, int kWidth, bool kTakesTurns = true>
struct ForwardBlock {
  static constexpr int kSlots = 3, kQuerySlots = 2;
  // Hopper keeps about 14 bits of an FP8 product's sums, so a long sum would stop growing. After
  // this many tiles it moves to an FP32 total in shared memory.
  static constexpr unsigned kStepsPerSum = 16;

  using Scores = fp8::Scores;

  struct Shared {
    typename RowTile<kWidth>::Storage q[kQuerySlots], k[kSlots];
    typename ValueTile<kWidth>::Storage v[kSlots];
    float4 totals[kWidth / 8][kConsumers];
    QueryScales query_scales[kQuerySlots];
    KeyScales key_scales[kSlots];
    Control<kSlots, kQuerySlots, 4> control;
    RingBarriers<kSlots> values;
  };
  static_assert(sizeof(Shared) <= kSharedLimit, "the tiles do not fit SM90's shared memory");

  const Arguments& arguments;
  const Batch& batch = arguments.batch;
  Shared& shared = shared_memory<Shared>();
  Ring<RowTile<kWidth>, kQuerySlots> queries{shared.q, shared.control.resident};
  Ring<RowTile<kWidth>, kSlots> keys{shared.k, shared.control.streamed};
  Ring<ValueTile<kWidth>, kSlots> values{shared.v, shared.values};
  const int warp = uniform(threadIdx.x / 32) - kGroupThreads / 32;
  const Turns<kTakesTurns> turns{warp / 4};

  // The tiles of keys that a tile of queries visits. If it sees none it still takes one step, on
  // whatever its slots hold; its results are dropped.
  __device__ static Range visited(const Work& work) {
    return {work.seen.begin & -kTokens, most(work.seen.end, 1)};
  }

  __device__ __forceinline__ void produce() {
    const Operands& from = arguments.operands;
    shared.control.template produce<kTokens, false>(batch, queries, [&](const Work& work) {
      const auto piece = [&](auto& to, const void* all, int64_t index) -> Attachment {
        const void* const bytes = static_cast<const uint8_t*>(all) + index * sizeof(to);
        return {ptx::shared_address(&to), bytes, work.seen.empty() ? 0 : int{sizeof(to)}};
      };
      const int q = queries.latest();
      const int64_t own = tile_index<kTokens>(batch.queries, work.sequence, batch.heads, work.head, work.row);
      Producer::copy(queries.full(q), piece(shared.q[q], from.q, own),
                     piece(shared.query_scales[q], from.query_scales, own));
      const Range steps = visited(work);
      int64_t tile = tile_index<kTokens>(batch.keys, work.sequence, batch.kv_heads(),
                                         unsigned(work.head) / batch.group, steps.begin);
#pragma unroll 1
      for (int key = steps.begin; key < steps.end; key += kTokens, ++tile) {
        const int k = keys.wait_empty();
        Producer::copy(keys.full(k), piece(shared.k[k], from.k, tile),
                       piece(shared.key_scales[k], from.key_scales, tile));
        const int v = values.wait_empty();
        Producer::copy(values.full(v), piece(shared.v[v], from.v, tile));
      }
    });
  }

  // A consumer warp's state.
  int description = 0, steps = 0, key = 0;
  const Work* work = nullptr;
  Range unmasked{};
  Operand<kWarpRows, kWidth / 2> q{};
  Operand<kWarpRows, kTokens / 2> weights{};
  Sums<kWarpRows, kWidth> out{};
  ScaledSoftmax softmax{};
  unsigned steps_taken = 0;
  float total_factors[2]{};  // what the total must be multiplied by

  __device__ __forceinline__ bool take_queries() {
    work = shared.control.next(queries, description);
    if (!work) return false;
    const Range range = uniform(visited(*work));
    key = range.begin;
    steps = unsigned(range.end - range.begin + kTokens - 1) / kTokens;
    unmasked = uniform(work->mask.seen_by_all(first_row(*work), kWarpRows));
    q = Operand<kWarpRows, kWidth / 2>(queries[queries.latest()].from(warp * kWarpRows).left());
    pin(q);
    return true;
  }

  __device__ int first_row(const Work& of) const { return of.row + warp * kWarpRows; }

  __device__ __forceinline__ void start_scores(Scores& scores, int k) {
    start_product<E4M3, kWidth / 2>(kFresh, scores, along(q), along(keys[k]));
  }

  __device__ __forceinline__ void start_output(int v) {
    start_product<E4M3, kTokens / 2>(kAdding, out, along(weights), along(values[v]));
  }

  __device__ __forceinline__ void weigh(Scores& scores, int k, KeyScales scales) {
    keys.release(k);
    if (!unmasked.covers(key, kTokens)) apply_mask(scores, work->mask, first_row(*work), key);
    key += kTokens;
    softmax.weigh(scores, scales);
  }

  __device__ __forceinline__ void weigh_first(Scores& scores, int k) {
    softmax.restart(shared.query_scales[queries.latest()], warp * kWarpRows, batch.scale_log2);
    queries.release(queries.latest());
    weigh(scores, k, shared.key_scales[k]);
    if (work->seen.empty()) softmax = {};
  }

  __device__ __forceinline__ void round(Scores& scores) { weights = encode(scores); }

  __device__ __forceinline__ void continue_tile() {
    Scores scores;
    const int v = values.wait_full(), k = keys.wait_full();
    start_both(*this, scores, k, v);
    const KeyScales scales = shared.key_scales[k];
    finish_products<1>(scores);
    weigh(scores, k, scales);
    const bool moves = ++steps_taken % kStepsPerSum == 0;
    pin(scores);
    if (__any_sync(kWholeWarp, moves || softmax.factors[0] != 1 || softmax.factors[1] != 1)) {
      finish_products<0>(weights, out);
      if (moves) move_to_total();
      out.for_each([&](float& value, int i, int) { value *= softmax.factors[i]; });
      TE_UNROLL
      for (int i = 0; i < 2; ++i) total_factors[i] *= softmax.factors[i];
    }
    finish_products<0>(weights, out);
    values.release(v);
    round(scores);
  }

  __device__ float4& total(int block) const {
    return shared.totals[block][warp * 32 + ptx::read_lane()];
  }

  __device__ __forceinline__ void add_total() {
    TE_UNROLL
    for (int n = 0; n < kWidth / 8; ++n) {
      const auto kept = bit_cast<Pack<float, 4>>(total(n));
      TE_UNROLL
      for (int r = 0; r < 4; ++r) {
        out.blocks[0][n][r] = fmaf(kept.at[r], total_factors[r / 2], out.blocks[0][n][r]);
      }
    }
  }

  __device__ __forceinline__ void move_to_total() {
    if (steps_taken > kStepsPerSum) add_total();
    TE_UNROLL
    for (int n = 0; n < kWidth / 8; ++n) {
      const float (&block)[4] = out.blocks[0][n];
      total(n) = {block[0], block[1], block[2], block[3]};
    }
    out = {};
    total_factors[0] = total_factors[1] = 1;
  }

  __device__ __forceinline__ void write(const Work& done, const ScaledSoftmax& finished) {
    if (steps_taken >= kStepsPerSum) add_total();
    steps_taken = 0;
    if (uniform(done.seen.empty())) out = {};
    write_output<T>(arguments, done, first_row(done), out, finished);
  }
};

template <class T, int kWidth, bool kTakesTurns = true>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ Arguments arguments) {
  ForwardBlock<T, kWidth, kTakesTurns> block{arguments};
  run_forward(block);
}

}  // namespace te::attn::fp8
