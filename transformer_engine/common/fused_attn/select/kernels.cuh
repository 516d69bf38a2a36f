// The three passes that choose block lists: pool the queries, score the keys, keep the best.
//
// Their time is one read of K and a ninth of Q. Keys are not pooled, since a mean loses the single
// key that draws a head's attention; docs/sparse-attention.md has the figures.
#pragma once

#include <transformer_engine/select_blocks.h>

#include "fused_attn/blocks.cuh"
#include "fused_attn/softmax.cuh"

namespace te::attn::top_k {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kSampleStep = 9;  // odd, so that it meets every column of an image's grid
constexpr int kPiece = 8;       // the values in a lane's 16 bytes

struct Arguments {
  Sequences queries, keys;
  Window window;
  Rows q, k;
  uint32_t heads, group, query_blocks, key_blocks;
  float scale_log2;
  uint4* pooled;  // [list, q.width / kPiece], where a list is a (plane, head, block of queries)
  float* scores;  // [list, key_blocks], written where the mask reaches
  int count, list_width;
  int *counts, *indices;

  TE_HOST_DEVICE uint32_t lists() const { return queries.batch * heads * query_blocks; }
  __device__ int64_t list(int plane, int head, int block) const {
    return (int64_t{plane} * heads + head) * query_blocks + block;
  }
  __device__ Mask mask(int plane) const {
    return Mask::of(window, queries.span(plane).length, keys.span(plane).length);
  }
};

// A thread averages one piece of a block's sampled rows. Neighbours take neighbouring pieces.
//
// The block's queries share their list, so under a causal mask it may depend on none after the
// first. The sample then runs backwards from that one.
template <class T>
__global__ void __launch_bounds__(kThreads)
    pool_kernel(const __grid_constant__ Arguments arguments) {
  const uint32_t pieces = arguments.q.width / kPiece;
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= uint64_t{arguments.lists()} * pieces) return;
  const uint32_t piece = index % pieces, line = index / pieces, head = line % arguments.heads;
  const uint32_t block = line / arguments.heads % arguments.query_blocks;
  const uint32_t plane = line / arguments.heads / arguments.query_blocks;
  const int first = block * kBlock, remaining = arguments.queries.span(plane).length - first;
  const int direction = arguments.window.right == 0 ? -1 : 1;
  const int rows = least(direction < 0 && remaining > 0 ? first + 1 : remaining, kBlock);

  float2 sums[4] = {};
  TE_UNROLL
  for (int row = 0; row < kBlock; row += kSampleStep) {
    const auto* from =
        reinterpret_cast<const uint4*>(arguments.q.at(plane, head, first + direction * row));
    const uint4 got = row < rows ? from[piece] : uint4{};
    const uint32_t words[] = {got.x, got.y, got.z, got.w};
    TE_UNROLL
    for (int w = 0; w < 4; ++w) {
      sums[w].x += unpack<T>(words[w]).x;
      sums[w].y += unpack<T>(words[w]).y;
    }
  }
  const float share = __fdividef(1, most((rows + kSampleStep - 1) / kSampleStep, 1));
  const auto word = [&](int w) { return pack<T>(sums[w].x * share, sums[w].y * share); };
  arguments.pooled[arguments.list(plane, head, block) * pieces + piece] = {word(0), word(1),
                                                                           word(2), word(3)};
}

// Sixteen rows as an operand, straight from global memory. A lane loads whole pieces, which puts
// the columns out of order, but alike for both sides of a product.
template <int kWidth>
struct Pieces {
  uint4 upper[kWidth / 32], lower[kWidth / 32];  // of the lane's rows g and g + 8

  // line(row) is a row's address, or null for zeros.
  template <class Line>
  __device__ __forceinline__ void load(const Line& line, int width) {
    const auto load_row = [&](uint4(&to)[kWidth / 32], const uint4* from) {
      TE_UNROLL
      for (int i = 0; i < kWidth / 32; ++i) {
        const int piece = 4 * i + lane_index() % 4;
        to[i] = from && piece * kPiece < width ? from[piece] : uint4{};
      }
    };
    load_row(upper, line(lane_index() / 4));
    load_row(lower, line(lane_index() / 4 + 8));
  }

  __device__ Matrices left(int k) const {
    const uint4 a = upper[k / 32], b = lower[k / 32];
    return k % 32 == 0 ? Matrices{a.x, b.x, a.y, b.y} : Matrices{a.z, b.z, a.w, b.w};
  }
  __device__ Matrices right_transposed(int k) const {
    const Matrices m = left(k);
    return {m.r[0], m.r[2], m.r[1], m.r[3]};
  }
};

// A log-sum-exp in base 2 that is not finished.
struct Mass {
  float top, sum;
};

// Of the lane's row i, over the first `keys` columns.
template <int kKeys>
__device__ __forceinline__ Mass mass_of(Sums<16, kKeys>& scores, int i, int keys, float scale) {
  Mass mass{-kFloatMax, 0};
  TE_UNROLL
  for (int j = 0; j < scores.kLaneCols; ++j) {
    scores(i, j) = scores.col(j) < keys ? scores(i, j) * scale : minus_infinity();
    mass.top = fmaxf(mass.top, scores(i, j));
  }
  mass.top = quad_max(mass.top);
  TE_UNROLL
  for (int j = 0; j < scores.kLaneCols; ++j) mass.sum += exp2_fast(scores(i, j) - mass.top);
  return {mass.top, quad_sum(mass.sum)};
}

__device__ __forceinline__ float log_sum_exp(const Mass (&parts)[kWarps]) {
  float top = -kFloatMax, sum = 0;
  for (const Mass& part : parts) top = fmaxf(top, part.top);
  for (const Mass& part : parts) sum += part.sum * exp2_fast(part.top - top);
  return top + __log2f(sum);
}

// A thread block keeps a block of keys in its registers. The pooled queries that reach it, of all
// the heads in its group, pass by 16 at a time.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    score_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kWarpKeys = kBlock / kWarps;
  __shared__ Mass masses[2][16][kWarps];
  const uint32_t kv_heads = arguments.heads / arguments.group, kv_head = blockIdx.x % kv_heads;
  const int block = blockIdx.x / kv_heads % arguments.key_blocks;
  const int plane = blockIdx.x / kv_heads / arguments.key_blocks;
  const int warp = threadIdx.x / 32, width = arguments.k.width;
  const Mask mask = arguments.mask(plane);
  const Range reach = blocks_of(mask.transposed().seen_by_any(block * kBlock, kBlock));
  if (reach.empty()) return;

  const int first_key = block * kBlock + warp * kWarpKeys, keys = mask.cols - first_key;
  Pieces<kWidth> k[kWarpKeys / 16];
  TE_UNROLL
  for (int n = 0; n < kWarpKeys / 16; ++n) {
    const auto key = [&](int row) {
      const uint16_t* const line = arguments.k.at(plane, kv_head, first_key + 16 * n + row);
      return 16 * n + row < keys ? reinterpret_cast<const uint4*>(line) : nullptr;
    };
    k[n].load(key, width);
  }

  const uint32_t rows = (reach.end - reach.begin) * arguments.group;
  const auto list_of = [&](uint32_t row) {
    return arguments.list(plane, kv_head * arguments.group + row % arguments.group,
                          reach.begin + row / arguments.group);
  };
  for (uint32_t first = 0; first < rows; first += 16) {
    const auto query = [&](int row) {
      return first + row < rows ? arguments.pooled + list_of(first + row) * (width / kPiece)
                                : nullptr;
    };
    Pieces<kWidth> q;
    q.load(query, width);
    Sums<16, kWarpKeys> scores{};
    scores.template add_product<T, kWidth>(
        [&](int, int depth) { return q.left(depth); },
        [&](int depth, int col) { return k[col / 16].right_transposed(depth); });

    auto& parts = masses[first / 16 % 2];
    TE_UNROLL
    for (int i = 0; i < scores.kLaneRows; ++i) {
      const Mass mass = mass_of(scores, i, keys, arguments.scale_log2);
      if (lane_index() % 4 == 0) parts[scores.row(i)][warp] = mass;
    }
    __syncthreads();
    if (threadIdx.x < 16 && first + threadIdx.x < rows) {
      arguments.scores[list_of(first + threadIdx.x) * arguments.key_blocks + block] =
          log_sum_exp(parts[threadIdx.x]);
    }
  }
}

// Rises with the score, and among equals towards the first block. NaN comes last. It is never 0.
__device__ __forceinline__ uint64_t rank_of(float score, bool forced, int block) {
  const uint32_t bits = bits_of(fmaxf(score, minus_infinity()));
  const uint32_t order = forced ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return uint64_t{order} << 32 | ~static_cast<uint32_t>(block);
}

__device__ __forceinline__ uint64_t highest_in_warp(uint64_t rank) {
  const uint32_t high = __reduce_max_sync(kWholeWarp, static_cast<uint32_t>(rank >> 32));
  const uint32_t own = rank >> 32 == high ? static_cast<uint32_t>(rank) : 0;
  return uint64_t{high} << 32 | __reduce_max_sync(kWholeWarp, own);
}

// A warp writes one list. For each entry it looks for the highest rank below the last.
__global__ void __launch_bounds__(kThreads)
    keep_kernel(const __grid_constant__ Arguments arguments) {
  const uint32_t list = blockIdx.x * kWarps + threadIdx.x / 32;
  if (list >= arguments.lists()) return;
  const int first = list % arguments.query_blocks * kBlock;
  const Mask mask = arguments.mask(list / arguments.query_blocks / arguments.heads);
  const Mask diagonal = Mask::of({0, 0, arguments.window.bottom_right}, mask.rows, mask.cols);
  const Range reach = blocks_of(mask.seen_by_any(first, kBlock));
  const Range local = blocks_of(diagonal.seen_by_any(first, kBlock));
  const int forced = local.end - local.begin + (reach.meets(0, 1) && !local.meets(0, 1));
  const int count = least(most(arguments.count, forced), reach.end - reach.begin);

  const float* const scores = arguments.scores + int64_t{list} * arguments.key_blocks;
  int* const indices = arguments.indices + int64_t{list} * arguments.list_width;
  uint64_t last = ~uint64_t{0};
  for (int entry = 0; entry < count; ++entry) {
    uint64_t best = 0;
    for (int block = reach.begin + lane_index(); block < reach.end; block += 32) {
      const uint64_t rank = rank_of(scores[block], block == 0 || local.meets(block, 1), block);
      if ((entry == 0 || rank < last) && rank > best) best = rank;
    }
    last = highest_in_warp(best);
    if (lane_index() == 0) indices[entry] = ~static_cast<uint32_t>(last);
  }
  for (int entry = count + lane_index(); entry < arguments.list_width; entry += 32) {
    indices[entry] = -1;
  }
  if (lane_index() == 0) arguments.counts[list] = count;
}

}  // namespace te::attn::top_k
