// The FP8 forward kernel, which takes its steps as sm90/steps.cuh says. The pre-pass has laid the
// tiles out, so they are plain bulk copies.
#pragma once

#include "fused_attn/fp8/softmax.cuh"
#include "fused_attn/sm90/steps.cuh"

namespace te::attn::fp8 {

using namespace sm90;

// P V, and eight more columns that each hold the sums of the latest weights.
template <int kWidth>
struct Output : Sums<kWarpRows, kWidth> {
  float sums[4];
};

template <int kWidth>
__device__ __forceinline__ void pin(Output<kWidth>& out) {
  sm90::pin(out);
  TE_UNROLL
  for (float& sum : out.sums) ptx::pin(sum);
}

template <class T, int kWidth>
struct ForwardBlock {
  static constexpr int kSlots = 3, kQuerySlots = 2;
  // Hopper keeps about 14 bits of an FP8 product's sums, so a long sum would stop growing. After
  // this many tiles it moves to an FP32 total in shared memory.
  static constexpr unsigned kStepsPerSum = 8;

  using Scores = fp8::Scores;

  // Eight more channels of V, all ones, give the sums of the weights.
  struct Values {
    struct Storage {
      typename ValueTile<kWidth>::Storage codes;
      uint32_t ones[8 * kTokens / 4];
    };
  };

  struct Shared {
    typename RowTile<kWidth>::Storage q[kQuerySlots], k[kSlots];
    typename Values::Storage v[kSlots];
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
  Ring<Values, kSlots> values{shared.v, shared.values};
  const int warp = uniform(threadIdx.x / 32) - kGroupThreads / 32;
  const Turns<false> turns{warp / 4};  // taking them costs 3% here

  // The tiles of keys that a tile of queries visits, from the last: the first key often has by far
  // the largest score, and would leave the others little of E4M3's range. If it sees none it still
  // takes one step, on whatever its slots hold; those results are dropped.
  __device__ static int last_key(const Work& work) { return most(work.seen.end - 1, 0) & -kTokens; }
  __device__ static int count_steps(const Work& work) {
    return unsigned(last_key(work) - (work.seen.begin & -kTokens)) / kTokens + 1;
  }

  __device__ __forceinline__ void write_ones() {
    constexpr int kWords = sizeof(shared.v[0].ones) / 4;
    if (threadIdx.x >= kWords) return;
    TE_UNROLL
    for (auto& slot : shared.v) slot.ones[threadIdx.x] = 0x38383838;
    ptx::fence_before_copies();
  }

  __device__ __forceinline__ void produce() {
    const Operands& from = arguments.operands;
    shared.control.template produce<kTokens, false>(batch, queries, [&](const Work& work) {
      const auto piece = [&](auto& to, const void* all, int64_t index) -> Attachment {
        const void* const bytes = static_cast<const uint8_t*>(all) + index * sizeof(to);
        return {ptx::shared_address(&to), bytes, work.seen.empty() ? 0 : int{sizeof(to)}};
      };
      const int q = queries.latest();
      const int64_t own =
          tile_index<kTokens>(batch.queries, work.sequence, batch.heads, work.head, work.row);
      Producer::copy(queries.full(q), piece(shared.q[q], from.q, own),
                     piece(shared.query_scales[q], from.query_scales, own));
      int64_t tile = tile_index<kTokens>(batch.keys, work.sequence, batch.kv_heads(),
                                         unsigned(work.head) / batch.group, last_key(work));
#pragma unroll 1
      for (int left = count_steps(work); left > 0; --left, --tile) {
        const int k = keys.wait_empty();
        Producer::copy(keys.full(k), piece(shared.k[k], from.k, tile),
                       piece(shared.key_scales[k], from.key_scales, tile));
        const int v = values.wait_empty();
        Producer::copy(values.full(v), piece(shared.v[v].codes, from.v, tile));
      }
    });
  }

  // A consumer warp's state.
  int description = 0, steps = 0, key = 0;
  const Work* work = nullptr;
  Range unmasked{};
  Operand<kWarpRows, kWidth / 2> q{};
  Operand<kWarpRows, kTokens / 2> weights{};
  Output<kWidth> out{};
  WideCodes codes{};
  ScaledSoftmax softmax{};
  unsigned steps_taken = 0;
  float total_factors[2]{};  // what the total must be multiplied by

  __device__ __forceinline__ bool take_queries() {
    work = shared.control.next(queries, description);
    if (!work) return false;
    key = uniform(last_key(*work));
    steps = uniform(count_steps(*work));
    unmasked = uniform(work->mask.seen_by_all(first_row(*work), kWarpRows));
    q = Operand<kWarpRows, kWidth / 2>(queries[queries.latest()].from(warp * kWarpRows).left());
    sm90::pin(q);
    return true;
  }

  __device__ int first_row(const Work& of) const { return of.row + warp * kWarpRows; }

  __device__ __forceinline__ void start_scores(Scores& scores, int k) {
    start_product<E4M3, kWidth / 2>(kFresh, scores, along(q), along(keys[k]));
  }

  __device__ __forceinline__ void start_output(int v) {
    const auto left = along(weights);
    const auto right = along(ValueTile<kWidth>(shared.v[v].codes));
    TE_UNROLL
    for (int k = 0; k < kTokens / 2; k += 16)
      ptx::wgmma(out.blocks[0], out.sums, left(k), right(k));
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void weigh(Scores& scores, int k, KeyScales scales) {
    keys.release(k);
    if (!unmasked.covers(key, kTokens)) apply_mask(scores, work->mask, first_row(*work), key);
    key -= kTokens;
    codes = softmax.weigh(scores, scales);
    TE_UNROLL
    for (int j = 0; j < Scores::kLaneCols; ++j) ptx::pin(codes.pairs[j % 2][j / 2]);
  }

  __device__ __forceinline__ void weigh_first(Scores& scores, int k) {
    softmax.restart(shared.query_scales[queries.latest()], warp * kWarpRows, batch.scale_log2);
    queries.release(queries.latest());
    weigh(scores, k, shared.key_scales[k]);
  }

  __device__ __forceinline__ void round(const Scores&) { weights = codes.narrowed(); }

  __device__ __forceinline__ void continue_tile() {
    Scores scores;
    const int v = values.wait_full(), k = keys.wait_full();
    start_both(*this, scores, k, v);
    const KeyScales scales = shared.key_scales[k];
    finish_products<1>(scores);
    weigh(scores, k, scales);
    const bool rescales = __any_sync(kWholeWarp, softmax.factor(0) != 1 || softmax.factor(1) != 1);
    // This branch also keeps ptxas from waiting for P V before it has made the weights.
    if (++steps_taken % kStepsPerSum == 0) {
      finish_products<0>(weights, out);
      move_to_total();
    }
    finish_products<0>(weights, out);
    values.release(v);
    if (rescales) {
      out.for_each([&](float& value, int i, int) { value *= softmax.factor(i); });
      TE_UNROLL
      for (int i = 0; i < 2; ++i) total_factors[i] *= softmax.factor(i);
    }
    TE_UNROLL
    for (int i = 0; i < 2; ++i) softmax.add_earlier(i, out.sums[2 * i]);
    // Given a constant here, ptxas runs the products one by one.
    TE_UNROLL
    for (float& sum : out.sums) sum -= sum;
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
    out.for_each([](float& value, int, int) { value = 0; });
    total_factors[0] = total_factors[1] = 1;
  }

  __device__ void write_early(const Work&, const ScaledSoftmax&) {}

  __device__ __forceinline__ void write(const Work& done, ScaledSoftmax& finished) {
    TE_UNROLL
    for (int i = 0; i < 2; ++i) finished.add_last(i, out.sums[2 * i]);
    if (steps_taken >= kStepsPerSum) add_total();
    steps_taken = 0;
    if (uniform(done.seen.empty())) out = {}, finished = {};
    write_lse(arguments, done, first_row(done), finished);
    write_output<T>(arguments, done, first_row(done), out, finished);
  }
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ Arguments arguments) {
  ForwardBlock<T, kWidth> block{arguments};
  block.write_ones();
  run_forward(block);
}

}  // namespace te::attn::fp8
