// The NVFP4 forward kernel, with one persistent block per SM, as in sm120/forward.cuh.
//
// A block keeps 256 queries while the producer warp streams tiles of K and V, each through its own
// pipeline. The pre-pass has laid the tiles out, so they load as plain bulk copies; a 16-bit V
// loads through its tensor map. Each consumer warp owns 32 queries, and adds their exact keys last.
//
// Shared memory: 4 + kStages quantized tiles of 36 kWidth bytes, kStages tiles of V, and the
// barriers.
#pragma once

#include "fused_attn/nvfp4/exact_keys.cuh"
#include "fused_attn/results.cuh"
#include "fused_attn/sm120/traits.h"

namespace te::attn::nvfp4 {

template <class T, int kWidth, bool kWithPv>
struct ForwardBlock {
  static constexpr int kQueries = kConsumers / 32 * kWarpRows, kStages = 3;
  static constexpr int kPanels = kWidth / 64;

  using Codes = CodeTile<kWidth>;
  using QueryTile = StageOf<Codes[kQueries / kTokens]>;
  struct Keys {
    Codes codes;
    float terms[kTokens];
  };
  using ValueTile = std::conditional_t<kWithPv, StageOf<Codes>, SharedTile<T, kTokens, kWidth>>;
  using RowSoftmax = std::conditional_t<kWithPv, Softmax, OnlineSoftmax<kWarpRows>>;
  using Scores = Accumulator<kWarpRows, kTokens>;
  using Output = Accumulator<kWarpRows, kWidth>;

  struct Shared {
    typename ValueTile::Storage v[kStages];
    Keys k[kStages];
    typename QueryTile::Storage q[1];
    Control<kStages> control;
    PipelineBarriers<kStages> value_barriers;
  };
  static_assert(sizeof(Shared) <= sm120::kSharedLimit, "the tiles do not fit shared memory");

  const Arguments& arguments;
  const Batch& batch = arguments.batch;
  Shared& shared = shared_memory<Shared>();
  Pipeline<QueryTile, 1> resident{shared.q, shared.control.resident};
  Pipeline<StageOf<Keys>, kStages> keys{shared.k, shared.control.streamed};
  Pipeline<ValueTile, kStages> values{shared.v, shared.value_barriers};

  __device__ __forceinline__ void run() {
    if (threadIdx.x == 0) shared.value_barriers.init(kConsumers);
    shared.control.init(kConsumers);
    const int warp = uniform(threadIdx.x / 32) - kWarpgroupThreads / 32;
    if (warp < 0) {
      ptx::shrink_registers<24>();
      if (warp == -1) produce();
    } else {
      ptx::grow_registers<240>();
      ping_pong(warp).start();
      shared.control.consume(resident, [&](const Work& work) { attend(work, warp); });
      ping_pong(warp).finish();
    }
  }

  // Two warps share each tensor core. With ping-pong, one issues MMAs while the other computes
  // softmax.
  __device__ static PingPong<kWithPv> ping_pong(int warp) { return {warp / 4}; }

  // The keys that the block visits, from the start of a tile.
  __device__ static Range visited(const Work& work) {
    return {work.seen.begin & -kTokens, work.seen.end};
  }

  __device__ int kv_head(const Work& work) const { return unsigned(work.head) / batch.group; }

  __device__ int64_t query_tile(const Work& work, int row) const {
    return tile_index<kTokens>(batch.queries, work.sequence, batch.heads, work.head, row);
  }

  // Describes a copy of all[first] and the count - 1 values after it.
  template <class Value>
  __device__ static BulkCopy bulk_copy(Value* to, const void* all, int64_t first, int count = 1) {
    return {ptx::shared_address(to), static_cast<const Value*>(all) + first,
            count * int{sizeof(Value)}};
  }

  __device__ __forceinline__ void produce() {
    const Operands& from = arguments.operands;
    Producer producer(shared.control.producer);
    shared.control.template produce<kQueries, false>(batch, resident, [&](const Work& work) {
      const Range steps = visited(work);
      const int rows = steps.empty() ? 0 : least(work.queries.length - work.row, kQueries);
      Producer::copy(resident.full(0), bulk_copy(shared.q[0], from.q, query_tile(work, work.row),
                                                 unsigned(rows + kTokens - 1) / kTokens));
      const auto key_tile = [&](int heads, int head) {
        return tile_index<kTokens>(batch.keys, work.sequence, heads, head, steps.begin);
      };
      uint32_t tile = key_tile(arguments.kv_heads, kv_head(work));
      int64_t terms = key_tile(batch.heads, work.head) * kTokens;
#pragma unroll 1
      for (int key = steps.begin; key < steps.end; key += kTokens, ++tile, terms += kTokens) {
        const int k = keys.wait_empty();
        Producer::copy(keys.full(k), bulk_copy(&shared.k[k].codes, from.k, tile),
                       bulk_copy(shared.k[k].terms, from.key_terms, terms, kTokens));
        const int v = values.wait_empty();
        if constexpr (kWithPv) {
          Producer::copy(values.full(v), bulk_copy(&shared.v[v], from.v, tile));
        } else {
          const Source source{arguments.v_map, work.plane, kv_head(work), work.keys.start,
                              Producer::length_to_clear(batch.keys, work.keys)};
          producer.load(values, v, source, key);
        }
      }
    });
  }

  __device__ __forceinline__ void attend(const Work& work, int warp) {
    const int row = work.row + warp * kWarpRows;
    const Range steps = uniform(visited(work));
    const Range needed = uniform(work.mask.seen_by_any(row, kWarpRows));
    const Range unmasked = uniform(work.mask.seen_by_all(row, kWarpRows));
    const Range near = uniform(exact_keys(work, warp).near());
    exact_keys(work, warp).prefetch();
    if (steps.empty()) resident.release(0);
    // Each V tile's factor is divided by the head's largest, and that ratio goes into P's block
    // scales.
    const float per_factor = kWithPv && !needed.empty() ? __fdividef(1, v_factor(work)) : 0;

    Output out{};
    RowSoftmax softmax(batch.scale_log2);
#pragma unroll 1
    for (int key = steps.begin; key < steps.end; key += kTokens) {
      const int k = keys.wait_full();
      const auto done_with_scores = [&] {
        keys.release(k);
        if (key + kTokens >= steps.end) resident.release(0);
      };
      ping_pong(warp).wait_turn();
      if (!needed.meets(key, kTokens)) {
        ping_pong(warp).pass_turn();
        done_with_scores();
        values.release(values.wait_full());
        continue;
      }
      Scores scores = score(shared.k[k], warp);
      done_with_scores();
      if (key == 0) ExactKeys::hide_first(scores);
      if (near.meets(key, kTokens)) exact_keys(work, warp).hide_near(scores, key);
      if (!unmasked.covers(key, kTokens)) {
        apply_mask(scores, work.mask, work.row + warp * kWarpRows, key);
      }
      add_values(scores, per_factor, softmax, out);
    }
    if (!needed.empty()) add_exact_keys(work, warp, softmax, out);
    softmax.finish();
    write_lse(arguments, work, work.row + warp * kWarpRows, softmax);
    write_output<T>(arguments, work, work.row + warp * kWarpRows, out, softmax);
  }

  __device__ ExactKeys exact_keys(const Work& work, int warp) const {
    return {arguments, work, work.row + warp * kWarpRows};
  }

  __device__ float v_factor(const Work& work) const {
    const int64_t first = int64_t{work.sequence} * arguments.kv_heads;
    return arguments.operands.v_factor[first + kv_head(work)];
  }

  __device__ __forceinline__ Scores score(const Keys& k, int warp) const {
    const Codes& q = shared.q[0][unsigned(warp) * kWarpRows / kTokens];
    LeftCodes left[kPanels][kWarpRows / 16];
    TE_UNROLL
    for (int i = 0; i < kPanels * 2; ++i) {
      left[i / 2][i % 2] =
          load_left(q.panels[i / 2], unsigned(warp) * kWarpRows % kTokens + i % 2 * 16);
    }
    Scores scores{};
    TE_UNROLL
    for (int col = 0; col < kTokens; col += 16) {
      TE_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const RightCodes right = load_right(k.codes.panels[panel], col);
        add_block(scores, 0, col, left[panel][0], right);
        add_block(scores, 16, col, left[panel][1], right);
      }
    }
    ping_pong(warp).pass_turn();
    const float factor = q.factor * k.codes.factor;
    scores.for_each([&](float& score, int, int j) {
      const auto pair = Pack<float, 2>::load(&k.terms[scores.col(j & ~1)]);
      score = fmaf(score, factor, pair.at[j % 2]);
    });
    return scores;
  }

  __device__ __forceinline__ void add_values(Scores& scores, float per_factor, RowSoftmax& softmax,
                                             Output& out) {
    if constexpr (kWithPv) {
      ProbQuantizer quantizer(scores);
      quantizer.rebase(softmax, out);
      // The wait keeps the two halves of P apart, so the second half's exponentials overlap with
      // the first half's MMAs.
      const QuantizedProbs upper = quantizer.to_probs(0, softmax);
      const int v = values.wait_full();
      const float unit = shared.v[v].factor * per_factor * kUnitScale;
      TE_UNROLL
      for (int row = 0; row < kWarpRows; row += 16) {
        const LeftCodes p = (row == 0 ? upper : quantizer.to_probs(row, softmax)).scaled(unit);
        TE_UNROLL
        for (int col = 0; col < kWidth; col += 16) {
          add_block(out, row, col, p, load_right(shared.v[v].panels[col / 64], col % 64));
        }
      }
      values.release(v);
    } else {
      softmax.rebase(scores, out);
      const int v = values.wait_full();
      softmax.to_probs(scores);
      out.template add_mma<T, kTokens>(
          [&](int i, int j) { return scores.template fragment<T>(i, j); }, values[v].as_b());
      values.release(v);
    }
  }

  // The exact keys come last, so that their large scores do not push P's scales out of E4M3's
  // range.
  __device__ __forceinline__ void add_exact_keys(const Work& work, int warp, RowSoftmax& softmax,
                                                 Output& out) const {
    if constexpr (kWithPv) {
      const float unit = v_factor(work) * (1 / (kUnitScale * kE2M1Max));
      out.for_each([&](float& value, int, int) { value *= unit; });
    }
    const unsigned row = work.row + warp * kWarpRows;
    const float* const terms = arguments.operands.query_terms + query_tile(work, row) * kTokens;
    TE_UNROLL
    for (int i = 0; i < out.kLaneRows; ++i) softmax.shift(i, terms[row % kTokens + out.row(i)]);
    exact_keys(work, warp).template attend<T>(softmax, out);
  }
};

template <class T, int kWidth, bool kWithPv>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ Arguments arguments) {
  ForwardBlock<T, kWidth, kWithPv>{arguments}.run();
}

template <class T, int kWidth, bool kWithPv>
Kernel<Arguments> describe_forward() {
  using Block = ForwardBlock<T, kWidth, kWithPv>;
  return {forward_kernel<T, kWidth, kWithPv>, sizeof(typename Block::Shared), Block::kQueries,
          kTokens};
}

}  // namespace te::attn::nvfp4
