// The weight-only GEMM: y = x w^T for a few rows of x, here called tokens. Its speed is bound by
// reading w.
//
// A block owns kRows rows of w and one split of K, which it streams through shared memory along
// with x. w is operand A of the MMA, so the tokens are its N and come in eights. The order along K
// does not matter, so each lane of a quad takes 16 adjacent bytes of a row of w, and the matching
// values of x. With split-K, a second kernel adds up the splits in a fixed order.
#pragma once

#include "gemm/weight_only/request.h"
#include "gemm/weight_only/stages.cuh"
#include "runtime/launch.cuh"
#include "tile/fragments.cuh"

namespace te::weight_only {

// Once tiles x tokens reaches this, a step processes its tiles in two halves. Blackwell's code
// would spill if it held the codes of all the tiles.
#if __CUDA_ARCH__ >= 1000
constexpr int kHalveStepFrom = 7 * 32;
#else
constexpr int kHalveStepFrom = INT32_MAX;
#endif

struct Arguments : Request {
  int splits, steps;  // of K, and in each split
  float* parts;       // [splits, tokens, N] if there are several
};

// In a step, each warp takes 64 bytes of each row in kTiles tiles of 16 rows. The warps form a grid
// of kAcross along K by kDown along the rows of w.
template <int kTokens_, int kAcross_, int kDown, int kTiles_, int kStages_>
struct Shape {
  static constexpr int kTokens = kTokens_, kAcross = kAcross_, kTiles = kTiles_, kStages = kStages_;
  static constexpr int kThreads = 32 * kAcross * kDown, kRows = 16 * kTiles * kDown;
};

// The epilogue for one row of w: scales its finished sums, adds the bias and writes them to y.
template <class Elements>
struct Epilogue {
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
  static constexpr int kThreads = Shape::kThreads, kChunks = 4 * kAcross;
  static constexpr int kDepth = kChunks * Elements::kValues, kRuns = Elements::kValues / 8;
  static_assert(kAcross % 2 == 0, "a step holds whole lines of the cache, and words of scales");
  static_assert(kRows <= kThreads, "a thread finishes one row");

  struct PlaceOfW {
    __device__ static int of(int row, int chunk) { return chunk ^ row % 2 * 4; }
  };
  struct PlaceOfX {
    __device__ static int of(int row, int chunk) { return chunk ^ row % 2 ^ chunk / 8 % 2 * 2; }
  };
  using W = Staged<kRows, kChunks, PlaceOfW>;
  using X = Staged<kTokens, kDepth / 8, PlaceOfX>;
  using Scales = StagedScales<kRows, kDepth / Elements::kBlock>;
  struct Stage {
    W w;
    X x;
    Scales scales;
  };
  union Shared {
    Stage stages[kStages];
    float partials[kAcross][kTokens][kRows + 4];  // padded against bank conflicts
  };
  static_assert(sizeof(Shared) <= 99 * 1024, "the stages do not fit SM120's shared memory");

  const Arguments& arguments;
  Shared& shared;
  const uint32_t first_row = blockIdx.x * kRows;
  const int rows = min(kRows, int(arguments.w.lines - first_row)), tokens = int(arguments.x.rows);
  // Lane 4g + t holds rows g and g + 8 of each tile, and accumulates tokens 2t and 2t + 1 of each
  // eight.
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, across = threadIdx.x / 32 % kAcross;
  const int own_row = threadIdx.x / 32 / kAcross * 16 * kTiles + g;
  float accumulators[kTiles][kTokens / 8][4] = {};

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
    // The first kStages - 1 steps only fill the pipeline.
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
    if constexpr (kTiles * kTokens >= kHalveStepFrom) {
      add_tiles<0, kTiles / 2>(stage);
      __syncwarp();  // keeps the second half's loads from moving up
      add_tiles<kTiles / 2, kTiles - kTiles / 2>(stage);
    } else {
      add_tiles<0, kTiles>(stage);
    }
  }

  template <int kFirst, int kCount>
  __device__ __forceinline__ void add_tiles(const Stage& stage) {
    const int chunk = 4 * across + t, block = chunk * Elements::kValues / Elements::kBlock;
    Elements elements[2 * kCount];
    TE_UNROLL
    for (int i = 0; i < 2 * kCount; ++i) {
      const int row = own_row + 16 * kFirst + 8 * i;
      elements[i].load(stage.w.at(row, chunk), &stage.scales.codes[row][block]);
    }
    TE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      Words x[kTokens / 8];
      TE_UNROLL
      for (int n = 0; n < kTokens / 8; ++n) {
        x[n] = Elements::in_order_of_run(stage.x.at(8 * n + g, chunk * kRuns + run));
      }
      TE_UNROLL
      for (int tile = 0; tile < kCount; ++tile) {
        const Words up = elements[2 * tile].run(run), down = elements[2 * tile + 1].run(run);
        TE_UNROLL
        for (int j = 0; j < 4; j += 2) {
          const ptx::Matrices a{up.at[j], down.at[j], up.at[j + 1], down.at[j + 1]};
          TE_UNROLL
          for (int n = 0; n < kTokens / 8; ++n) {
            tile::mma<T>(accumulators[kFirst + tile][n], a, x[n].at[j], x[n].at[j + 1]);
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
        shared.partials[across][8 * (j / 2) + 2 * t + j % 2][own_row + 8 * i] =
            accumulators[i / 2][j / 2][i % 2 * 2 + j % 2];
      }
    }
  }

  __device__ __forceinline__ void write(int row) const {
    const auto for_each_token = [&](const auto& body) {
#pragma unroll 4
      for (int token = 0; token < tokens; ++token) {
        float sum = 0;
        TE_UNROLL
        for (int i = 0; i < kAcross; ++i) sum += shared.partials[i][token][row];
        body(token, sum);
      }
    };
    if (arguments.splits == 1) {
      const Epilogue<Elements> epilogue{arguments, first_row + row};
      return for_each_token([&](int token, float sum) { epilogue.write(token, sum); });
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

constexpr int kReduceThreads = 256;

template <class Elements>
__global__ void __launch_bounds__(kReduceThreads)
    add_splits_kernel(const __grid_constant__ Arguments arguments) {
  const int64_t row = int64_t{blockIdx.x} * kReduceThreads + threadIdx.x, lines = arguments.w.lines;
  if (row >= lines) return;
  // The previous kernel did not itself start early, so its inputs can be read before waiting for
  // it.
  const Epilogue<Elements> epilogue{arguments, row};
  wait_for_previous_kernel();
  float sum = 0;
#pragma unroll 8
  for (int split = 0; split < arguments.splits; ++split) {
    sum += arguments.parts[(split * arguments.x.rows + blockIdx.y) * lines + row];
  }
  epilogue.write(blockIdx.y, sum);
}

template <class Elements, class Shape>
void launch(const Arguments& arguments, const Queue& queue) {
  const int64_t lines = arguments.w.lines;
  const dim3 blocks(unsigned(ceil_div(lines, Shape::kRows)), arguments.splits);
  constexpr int kBytes = sizeof(typename Block<Elements, Shape>::Shared);
  launch_kernel<weight_only_kernel<Elements, Shape>>(
      "the weight-only GEMM", {blocks, Shape::kThreads, kBytes}, queue, arguments);
  if (arguments.splits == 1) return;
  const dim3 reduce_blocks(unsigned(ceil_div(lines, kReduceThreads)), unsigned(arguments.x.rows));
  launch_kernel<add_splits_kernel<Elements>>("the weight-only GEMM's split-K sum",
                                             {reduce_blocks, kReduceThreads, 0, true}, queue,
                                             arguments);
}

}  // namespace te::weight_only
