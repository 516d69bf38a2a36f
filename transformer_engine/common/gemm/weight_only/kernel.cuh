// y = x w^T for a few rows of x, here called tokens, at the speed at which w can be read.
//
// A block owns kRows rows of w and one split of K, which it streams through shared memory along
// with x. w is the left operand of the matrix instruction, so tokens come in eights. A sum does not
// mind the order of its terms, so each lane of a quad takes 16 adjacent bytes of a row, and the
// values of x that match them. With several splits a second kernel adds them up, always in the same
// order.
#pragma once

#include "gemm/weight_only/request.h"
#include "gemm/weight_only/stages.cuh"
#include "ptx/mma.cuh"
#include "runtime/launch.cuh"

namespace te::weight_only {

// From this product of tiles and tokens on, a step takes its tiles in two halves: Blackwell's code
// would spill if it held the codes of all of them.
#if __CUDA_ARCH__ >= 1000
constexpr int kSumsInHalves = 7 * 32;
#else
constexpr int kSumsInHalves = INT32_MAX;
#endif

struct Arguments : Request {
  int splits, steps;  // of K, and in each split
  float* parts;       // [splits, tokens, N] if there are several
};

// In a step each warp takes 64 bytes of kTiles tiles of 16 rows. The warps stand kAcross side by
// side along K, and kDown above each other.
template <int kTokens_, int kAcross_, int kDown, int kTiles_, int kStages_>
struct Shape {
  static constexpr int kTokens = kTokens_, kAcross = kAcross_, kTiles = kTiles_, kStages = kStages_;
  static constexpr int kThreads = 32 * kAcross * kDown, kRows = 16 * kTiles * kDown;
};

// From the whole sums of one row of w to elements of y.
template <class Elements>
struct Finish {
  using T = typename Elements::Type;

  const Arguments& arguments;
  const int64_t row;
  const float scale = Elements::tensor_scale(arguments.w);
  const float bias = arguments.bias ? widen(static_cast<const T*>(arguments.bias)[row]) : 0.f;

  __device__ void write(int token, float sum) const {
    T* const y = static_cast<T*>(arguments.y.data);
    y[token * arguments.y.row_stride + row] = narrow<T>(fmaf(sum, scale, bias));
  }
};

template <class Elements, class Shape>
struct Block {
  using T = typename Elements::Type;
  static constexpr int kRows = Shape::kRows, kTiles = Shape::kTiles, kTokens = Shape::kTokens;
  static constexpr int kAcross = Shape::kAcross, kStages = Shape::kStages;
  static constexpr int kThreads = Shape::kThreads, kPieces = 4 * kAcross;
  static constexpr int kDepth = kPieces * Elements::kValues, kRuns = Elements::kValues / 8;
  static_assert(kAcross % 2 == 0, "a step holds whole lines of the cache, and words of scales");
  static_assert(kRows <= kThreads, "a thread finishes one row");

  struct PlaceOfW {
    __device__ static int of(int row, int piece) { return piece ^ row % 2 * 4; }
  };
  struct PlaceOfX {
    __device__ static int of(int row, int piece) { return piece ^ row % 2 ^ piece / 8 % 2 * 2; }
  };
  using W = Staged<kRows, kPieces, PlaceOfW>;
  using X = Staged<kTokens, kDepth / 8, PlaceOfX>;
  using Scales = StagedScales<kRows, kDepth / Elements::kBlock>;
  struct Stage {
    W w;
    X x;
    Scales scales;
  };
  union Shared {
    Stage stages[kStages];
    float sums[kAcross][kTokens][kRows + 4];  // padded against bank conflicts
  };
  static_assert(sizeof(Shared) <= 99 * 1024, "the stages do not fit SM120's shared memory");

  const Arguments& arguments;
  Shared& shared;
  const uint32_t first_row = blockIdx.x * kRows;
  const int rows = min(kRows, int(arguments.w.lines - first_row)), tokens = int(arguments.x.rows);
  // Lane 4g + t holds the rows g and g + 8 of each tile, and of the sums the tokens 2t and 2t + 1.
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, across = threadIdx.x / 32 % kAcross;
  const int own_row = threadIdx.x / 32 / kAcross * 16 * kTiles + g;
  float sums[kTiles][kTokens / 8][4] = {};

  __device__ __forceinline__ void run() {
    constexpr unsigned kPerByte = Elements::kValues / 16, kBlock = Elements::kBlock;
    const Copy& w = arguments.w;
    const Matrix& x = arguments.x;
    const uint32_t k = blockIdx.y * arguments.steps * kDepth;
    typename W::template Source<kThreads, ptx::Reuse::kNever> w_source(
        w.data + first_row * w.pitch, w.pitch, rows, k / kPerByte,
        w.vectorized && w.pitch % 16 == 0);
    typename X::template Source<kThreads, ptx::Reuse::kSoon> x_source(
        x.data, 2 * x.row_stride, tokens, 2 * int64_t{k}, x.vectorized && x.cols % 8 == 0);
    typename Scales::template Source<kThreads> scale_source(w, first_row, rows, k / kBlock);

    int left = int(min(w.length - k, int64_t{arguments.steps} * kDepth)), next = 0;
    const int steps = int(ceil_div(left, kDepth));
    // The loop starts early, with steps that only fetch.
#pragma unroll 1
    for (int step = 1 - kStages; step < steps; ++step, left -= kDepth) {
      ptx::cp_async_wait_group<kStages - 2>();
      __syncthreads();
      if (left > 0) {
        const unsigned depth = min(left, kDepth);
        Stage& stage = shared.stages[next];
        w_source.fill(stage.w, (depth + kPerByte - 1) / kPerByte);
        scale_source.fill(stage.scales, (depth + kBlock - 1) / kBlock);
        x_source.fill(stage.x, 2 * depth);
      }
      ptx::cp_async_commit_group();
      next = next == kStages - 1 ? 0 : next + 1;
      if (step >= 0) add(shared.stages[next]);
    }
    let_next_kernel_start();
    __syncthreads();
    keep();
    __syncthreads();
    if (threadIdx.x < rows) write(threadIdx.x);
  }

  __device__ __forceinline__ void add(const Stage& stage) {
    if constexpr (kTiles * kTokens >= kSumsInHalves) {
      add_tiles<0, kTiles / 2>(stage);
      __syncwarp();  // keeps the second half's loads from moving up
      add_tiles<kTiles / 2, kTiles - kTiles / 2>(stage);
    } else {
      add_tiles<0, kTiles>(stage);
    }
  }

  template <int kFirst, int kCount>
  __device__ __forceinline__ void add_tiles(const Stage& stage) {
    const auto mma = [](float (&d)[4], const ptx::Matrices& a, uint32_t b0, uint32_t b1) {
      kIsBrain<T> ? ptx::mma_bf16(d, a, b0, b1) : ptx::mma_f16(d, a, b0, b1);
    };
    const int piece = 4 * across + t, block = piece * Elements::kValues / Elements::kBlock;
    Elements elements[2 * kCount];
    TE_UNROLL
    for (int i = 0; i < 2 * kCount; ++i) {
      const int row = own_row + 16 * kFirst + 8 * i;
      elements[i].load(stage.w.at(row, piece), &stage.scales.codes[row][block]);
    }
    TE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      Words x[kTokens / 8];
      TE_UNROLL
      for (int n = 0; n < kTokens / 8; ++n) {
        x[n] = Elements::in_order_of_run(stage.x.at(8 * n + g, piece * kRuns + run));
      }
      TE_UNROLL
      for (int tile = 0; tile < kCount; ++tile) {
        const Words up = elements[2 * tile].run(run), down = elements[2 * tile + 1].run(run);
        TE_UNROLL
        for (int j = 0; j < 4; j += 2) {
          const ptx::Matrices a{up.at[j], down.at[j], up.at[j + 1], down.at[j + 1]};
          TE_UNROLL
          for (int n = 0; n < kTokens / 8; ++n) {
            mma(sums[kFirst + tile][n], a, x[n].at[j], x[n].at[j + 1]);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void keep() {
    TE_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      TE_UNROLL
      for (int j = 0; j < kTokens / 4; ++j) {
        shared.sums[across][8 * (j / 2) + 2 * t + j % 2][own_row + 8 * i] =
            sums[i / 2][j / 2][i % 2 * 2 + j % 2];
      }
    }
  }

  __device__ __forceinline__ void write(int row) const {
    const auto for_each_token = [&](const auto& body) {
#pragma unroll 4
      for (int token = 0; token < tokens; ++token) {
        float sum = 0;
        TE_UNROLL
        for (int i = 0; i < kAcross; ++i) sum += shared.sums[i][token][row];
        body(token, sum);
      }
    };
    if (arguments.splits == 1) {
      const Finish<Elements> finish{arguments, first_row + row};
      return for_each_token([&](int token, float sum) { finish.write(token, sum); });
    }
    const int64_t lines = arguments.w.lines;
    float* const part = arguments.parts + blockIdx.y * tokens * lines + first_row + row;
    for_each_token([&](int token, float sum) { part[token * lines] = sum; });
  }
};

template <class Elements, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    weight_only_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) uint8_t memory[];
  using Work = Block<Elements, Shape>;
  Work{arguments, *reinterpret_cast<typename Work::Shared*>(memory)}.run();
}

constexpr int kSumThreads = 256;

template <class Elements>
__global__ void __launch_bounds__(kSumThreads)
    add_splits_kernel(const __grid_constant__ Arguments arguments) {
  const int64_t row = int64_t{blockIdx.x} * kSumThreads + threadIdx.x, lines = arguments.w.lines;
  if (row >= lines) return;
  // The kernel before this one did not start early, so what it only reads is ready.
  const Finish<Elements> finish{arguments, row};
  wait_for_previous_kernel();
  float sum = 0;
#pragma unroll 8
  for (int split = 0; split < arguments.splits; ++split) {
    sum += arguments.parts[(split * arguments.x.rows + blockIdx.y) * lines + row];
  }
  finish.write(blockIdx.y, sum);
}

template <class Elements, class Shape>
void launch(const Arguments& arguments, const Queue& queue) {
  const int64_t lines = arguments.w.lines;
  const dim3 blocks(unsigned(ceil_div(lines, Shape::kRows)), arguments.splits);
  constexpr int kBytes = sizeof(typename Block<Elements, Shape>::Shared);
  launch_kernel<weight_only_kernel<Elements, Shape>>(
      "the weight-only product", {blocks, Shape::kThreads, kBytes}, queue, arguments);
  if (arguments.splits == 1) return;
  const dim3 sums(unsigned(ceil_div(lines, kSumThreads)), unsigned(arguments.x.rows));
  launch_kernel<add_splits_kernel<Elements>>("the weight-only product's sum",
                                             {sums, kSumThreads, 0, true}, queue, arguments);
}

}  // namespace te::weight_only
