// The NVFP4 forward kernel: one persistent block for each multiprocessor, as in sm120/forward.cuh.
//
// A block keeps 256 queries while the producer warp streams tiles of K and of V through a ring
// each. The pre-pass has laid the tiles out, so they are plain bulk copies; a 16-bit V comes
// through its tensor map. Each consumer warp owns 32 queries, and ends with their exact keys.
//
// Shared memory: 4 + kSlots quantized tiles of 36 kWidth bytes, kSlots tiles of V, and the
// barriers.
#pragma once

#include "fused_attn/nvfp4/exact_keys.cuh"
#include "fused_attn/results.cuh"
#include "fused_attn/sm120/traits.h"

namespace te::attn::nvfp4 {

// Lets a Ring hold plain structs.
template <class Contents>
struct Plain {
  using Storage = Contents;
};

template <class T, int kWidth, bool kWithPv>
struct ForwardBlock {
  static constexpr int kQueries = kConsumers / 32 * kWarpRows, kSlots = 3;
  static constexpr int kPanels = kWidth / 64;

  using Codes = CodeTile<kWidth>;
  using QueryTile = Plain<Codes[kQueries / kTokens]>;
  struct Keys {
    Codes codes;
    float terms[kTokens];
  };
  using ValueTile = std::conditional_t<kWithPv, Plain<Codes>, Tile<kTokens, kWidth>>;
  using RowSoftmax = std::conditional_t<kWithPv, Softmax, OnlineSoftmax<kWarpRows>>;
  using Scores = Sums<kWarpRows, kTokens>;
  using Output = Sums<kWarpRows, kWidth>;

  struct Shared {
    typename ValueTile::Storage v[kSlots];
    Keys k[kSlots];
    typename QueryTile::Storage q[1];
    Control<kSlots> control;
    RingBarriers<kSlots> value_barriers;
  };
  static_assert(sizeof(Shared) <= sm120::kSharedLimit, "the tiles do not fit shared memory");

  const Arguments& arguments;
  const Batch& batch = arguments.batch;
  Shared& shared = shared_memory<Shared>();
  Ring<QueryTile, 1> resident{shared.q, shared.control.resident};
  Ring<Plain<Keys>, kSlots> keys{shared.k, shared.control.streamed};
  Ring<ValueTile, kSlots> values{shared.v, shared.value_barriers};

  __device__ __forceinline__ void run() {
    if (threadIdx.x == 0) shared.value_barriers.init(kConsumers);
    shared.control.init(kConsumers);
    const int warp = uniform(threadIdx.x / 32) - kGroupThreads / 32;
    if (warp < 0) {
      ptx::shrink_registers<24>();
      if (warp == -1) produce();
    } else {
      ptx::grow_registers<240>();
      turns(warp).open();
      shared.control.consume(resident, [&](const Work& work) { attend(work, warp); });
      turns(warp).close();
    }
  }

  // Two warps share each tensor core. Kept apart, one multiplies while the other exponentiates.
  __device__ static Turns<kWithPv> turns(int warp) { return {warp / 4}; }

  // The keys that the block visits, from the start of a tile.
  __device__ static Range visited(const Work& work) {
    return {work.seen.begin & -kTokens, work.seen.end};
  }

  __device__ int kv_head(const Work& work) const { return unsigned(work.head) / batch.group; }

  __device__ int64_t query_tile(const Work& work, int row) const {
    return tile_index<kTokens>(batch.queries, work.sequence, batch.heads, work.head, row);
  }

  // `count` values for Producer::copy.
  template <class Value>
  __device__ static Attachment piece(Value* to, const void* all, int64_t first, int count = 1) {
    return {ptx::shared_address(to), static_cast<const Value*>(all) + first,
            count * int{sizeof(Value)}};
  }

  __device__ __forceinline__ void produce() {
    const Operands& from = arguments.operands;
    Producer producer(shared.control.producer);
    shared.control.template produce<kQueries, false>(batch, resident, [&](const Work& work) {
      const Range steps = visited(work);
      const int rows = steps.empty() ? 0 : least(work.queries.length - work.row, kQueries);
      Producer::copy(resident.full(0), piece(shared.q[0], from.q, query_tile(work, work.row),
                                             unsigned(rows + kTokens - 1) / kTokens));
      const auto key_tile = [&](int heads, int head) {
        return tile_index<kTokens>(batch.keys, work.sequence, heads, head, steps.begin);
      };
      uint32_t tile = key_tile(arguments.kv_heads, kv_head(work));
      int64_t terms = key_tile(batch.heads, work.head) * kTokens;
#pragma unroll 1
      for (int key = steps.begin; key < steps.end; key += kTokens, ++tile, terms += kTokens) {
        const int k = keys.wait_empty();
        Producer::copy(keys.full(k), piece(&shared.k[k].codes, from.k, tile),
                       piece(shared.k[k].terms, from.key_terms, terms, kTokens));
        const int v = values.wait_empty();
        if constexpr (kWithPv) {
          Producer::copy(values.full(v), piece(&shared.v[v], from.v, tile));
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
    // V's tiles count as shares of the largest, and those shares are folded into P's scales.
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
      turns(warp).take();
      if (!needed.meets(key, kTokens)) {
        turns(warp).pass();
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
    turns(warp).pass();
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
      WeightRounding rounding(scores);
      rounding.rebase(softmax, out);
      // The wait keeps the two halves apart, so the second's exponentials run under the first's
      // products.
      const Weights upper = rounding.weigh(0, softmax);
      const int v = values.wait_full();
      const float unit = shared.v[v].factor * per_factor * kUnitScale;
      TE_UNROLL
      for (int row = 0; row < kWarpRows; row += 16) {
        const LeftCodes p = (row == 0 ? upper : rounding.weigh(row, softmax)).scaled(unit);
        TE_UNROLL
        for (int col = 0; col < kWidth; col += 16) {
          add_block(out, row, col, p, load_right(shared.v[v].panels[col / 64], col % 64));
        }
      }
      values.release(v);
    } else {
      softmax.rebase(scores, out);
      const int v = values.wait_full();
      softmax.weigh(scores);
      out.template add_product<T, kTokens>(
          [&](int i, int j) { return scores.template operand<T>(i, j); }, values[v].right());
      values.release(v);
    }
  }

  // They come last, so that their large scores do not push P's scales out of E4M3's range.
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
