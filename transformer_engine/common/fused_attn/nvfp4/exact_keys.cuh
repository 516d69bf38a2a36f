// The keys that NVFP4 attention does not quantize. Trained models put most probability on the first
// keys and the nearest keys, and quantizing those caused three quarters of the loss on SmolLM2.
//
// Each run of 16 queries has 32 exact keys: the sequence's first 8, the 16 at the run's own
// positions, and the 8 before those. Warps need different keys, so they read them straight from
// global memory.
#pragma once

#include "fused_attn/nvfp4/kernels.cuh"
#include "fused_attn/nvfp4/mma.cuh"
#include "fused_attn/producer.cuh"

namespace te::attn::nvfp4 {

class ExactKeys {
 public:
  // For the warp's queries from `row`.
  __device__ ExactKeys(const Arguments& arguments, const Work& work, int row)
      : arguments_(arguments),
        work_(work),
        kv_head_(unsigned(work.head) / arguments.batch.group),
        row_(row),
        position_(row +
                  (arguments.batch.window.bottom_right ? work.mask.cols - work.mask.rows : 0)) {}

  // The warp's exact keys, apart from the sequence's first 8.
  __device__ Range near() const { return {position_ - kBefore, position_ + kWarpRows}; }

  // These two mask the exact keys in the quantized scores: the first keys in the first tile, and
  // the near keys in the tile from `key`.
  __device__ __forceinline__ static void hide_first(Accumulator<kWarpRows, kTokens>& scores) {
    scores.for_each([&](float& score, int, int j) {
      if (j < kFirst / 4) score = minus_infinity();
    });
  }

  __device__ __forceinline__ void hide_near(Accumulator<kWarpRows, kTokens>& scores,
                                            int key) const {
    const int ahead = key + scores.col(0) - position_ + kBefore;
    scores.for_each([&](float& score, int i, int j) {
      const unsigned place = ahead + (8 * (j / 2) + j % 2 - i / 2 * kRun);
      if (place < kBefore + kRun) score = minus_infinity();
    });
  }

  // Starts bringing the rows that `attend` reads into the L2 cache.
  __device__ __forceinline__ void prefetch() const {
    const auto fetch = [&](const Rows& rows, int head, Span span, int first) {
      const int row = first + lane_index();
      if (unsigned(row) >= unsigned(span.length)) return;
      const uint16_t* const line = rows.at(work_.plane, head, span.start + row);
      ptx::prefetch_to_l2(line);
      ptx::prefetch_to_l2(line + rows.width - 1);
    };
    fetch(arguments_.q, work_.head, work_.queries, row_);
    fetch(arguments_.k, kv_head_, work_.keys, position_);
    fetch(arguments_.v, kv_head_, work_.keys, position_);
  }

  // Adds the exact keys as two more steps of the online softmax. A single step spilled registers.
  template <class T, int kWidth, class Softmax>
  __device__ __forceinline__ void attend(Softmax& softmax,
                                         Accumulator<kWarpRows, kWidth>& out) const {
#pragma unroll 1
    for (int step = 0; step < 2; ++step) {
      Scores scores{};
      add_scores<T, kWidth>(step, scores);
      mask(step, scores);
      softmax.rebase(scores, out);
      softmax.to_probs(scores);
      add_values<T>(step, scores, out);
    }
  }

 private:
  static constexpr int kFirst = 8, kBefore = 8, kRun = 16;
  using Scores = Accumulator<kWarpRows, 16>;

  // A run's exact keys are four groups of eight, two for each step. Group 0 is the sequence's first
  // keys. Returns the first key of a group.
  __device__ int start_of(int run, int eight) const {
    return eight == 0 ? 0 : position_ + run * kRun - kBefore + 8 * (eight - 1);
  }

  // Reads eight rows from `first`, one per quad. Each lane takes eight of every 32 channels.
  __device__ Channels read(const Rows& rows, int head, Span span, int first) const {
    const int lane = ptx::read_lane();
    return {rows, work_.plane, head, span, first + lane / 4, lane % 4 * 8};
  }

  __device__ Channels read_keys(const Rows& rows, int run, int eight) const {
    return read(rows, kv_head_, work_.keys, start_of(run, eight));
  }

  // The order of the channels does not matter here, since Q and K have the same.
  template <class T, int kWidth>
  __device__ __forceinline__ void add_scores(int step, Scores& scores) const {
    TE_UNROLL
    for (int run = 0; run < kWarpRows / kRun; ++run) {
      Channels queries[2], keys[2];
      TE_UNROLL
      for (int n = 0; n < 2; ++n) {
        queries[n] = read(arguments_.q, work_.head, work_.queries, row_ + run * kRun + 8 * n);
        keys[n] = read_keys(arguments_.k, run, 2 * step + n);
      }
      TE_UNROLL
      for (int col = 0; col < kWidth; col += 32) {
        const Pack<uint32_t, 4> upper = queries[0].eight(col), lower = queries[1].eight(col);
        TE_UNROLL
        for (int n = 0; n < 2; ++n) {
          const Pack<uint32_t, 4> k = keys[n].eight(col);
          TE_UNROLL
          for (int w = 0; w < 4; w += 2) {
            const Matrices q{upper.at[w], lower.at[w], upper.at[w + 1], lower.at[w + 1]};
            mma<T>(scores.blocks[run][n], q, k.at[w], k.at[w + 1]);
          }
        }
      }
      __syncwarp();  // the next run's loads would not fit the registers yet
    }
  }

  // Applies the mask. Near keys that are also among the first 8 are masked, so that they count
  // once.
  __device__ __forceinline__ void mask(int step, Scores& scores) const {
    const int lane = ptx::read_lane();
    scores.for_each([&](float& score, int i, int j) {
      const int eight = 2 * step + j / 2, key = start_of(i / 2, eight) + lane % 4 * 2 + j % 2;
      const Range seen = work_.mask.seen_by_any(row_ + 8 * i + lane / 4, 1);
      const int begin = most(seen.begin, least(eight, 1) * kFirst);
      if (key < begin || key >= seen.end) score = minus_infinity();
    });
  }

  template <class T, int kWidth>
  __device__ __forceinline__ void add_values(int step, const Scores& probs,
                                             Accumulator<kWarpRows, kWidth>& out) const {
    TE_UNROLL
    for (int run = 0; run < kWarpRows / kRun; ++run) {
      const Matrices p = probs.template fragment<T>(kRun * run, 0);
      const Channels early_rows = read_keys(arguments_.v, run, 2 * step);
      const Channels late_rows = read_keys(arguments_.v, run, 2 * step + 1);
      TE_UNROLL
      for (int col = 0; col < kWidth; col += 32) {
        Pack<uint32_t, 4> early = early_rows.eight(col), late = late_rows.eight(col);
        quad_transpose(early.at);
        quad_transpose(late.at);
        TE_UNROLL
        for (int w = 0; w < 4; ++w) {
          mma<T>(out.blocks[run][col / 8 + w], p, ptx::movmatrix(early.at[w]),
                 ptx::movmatrix(late.at[w]));
        }
      }
    }
  }

  const Arguments& arguments_;
  const Work& work_;
  int kv_head_;
  int row_, position_;  // of the warp's first query, among the queries and among the keys
};

}  // namespace te::attn::nvfp4
