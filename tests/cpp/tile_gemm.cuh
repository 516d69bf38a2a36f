// A small GEMM, D[M, N] = A[M, K] B[N, K]^T, built on the tile layer alone (SM90).
//
// A block owns 128 rows of D and loops over their 128x128 tiles. One producer warp loads A and B
// with TMA through a pipeline, and two consumer warpgroups each compute 64 rows with wgmma. The
// blocks of a cluster are neighbours along M, so they share each tile of B by multicast.
#pragma once

#include "tile/cluster.cuh"
#include "tile/tma_store.cuh"
#include "tile/wgmma.cuh"

namespace tile_gemm {

using namespace te::tile;
using namespace te::tile::sm90;
namespace ptx = te::ptx;

constexpr int kTileM = 128, kTileN = 128, kStages = 3;
constexpr int kConsumers = 2 * kWarpgroupThreads, kThreads = kConsumers + 32;

enum Variant {
  kPlain,
  kRegisterA,  // A passes through registers
  kMnMajorB,   // B is stored as [K, N]
};

struct Arguments {
  TensorMap a, b;
  StoreMap d;
  int n, k;
};

template <class A_, class B_, class D_, int kTileK_, int kClusterSize_, Variant kVariant_ = kPlain>
struct Gemm {
  using A = A_;
  using B = B_;
  using D = D_;
  static constexpr int kTileK = kTileK_, kClusterSize = kClusterSize_;
  static constexpr Variant kVariant = kVariant_;

  using TileA = SharedTile<A, kTileM, kTileK>;
  using TileB = std::conditional_t<kVariant == kMnMajorB, SharedTile<B, kTileK, kTileN>,
                                   SharedTile<B, kTileN, kTileK>>;
  using TileD = SharedTile<D, kTileM, kTileN>;
  using WarpAccumulator = Accumulator<kWarpRows, kTileN>;

  struct Stage {
    typename TileA::Storage a;
    typename TileB::Storage b;
  };
  using Stages = ClusterPipeline<StageOf<Stage>, kStages, kClusterSize>;

  struct Shared {
    Stage stages[kStages];
    typename TileD::Storage d;
    PipelineBarriers<kStages> barriers;
  };
  static_assert(sizeof(Shared) <= kSharedLimit);

  const Arguments& arguments;
  Shared& shared = shared_memory<Shared>();
  Stages pipeline{shared.stages, shared.barriers};
  const int warp = uniform(threadIdx.x / 32), row = blockIdx.x * kTileM;

  __device__ __forceinline__ void run() {
    if (threadIdx.x == 0) Stages::init(shared.barriers, kConsumers);
    sync_cluster<kClusterSize>();
    if (warp == kConsumers / 32) {
      for (int col = 0; col < arguments.n; col += kTileN) load(col);
    } else {
      for (int col = 0; col < arguments.n; col += kTileN) store(multiply(), col);
      if (threadIdx.x == 0) ptx::tma_store_wait<0>();
      __syncwarp();
    }
    sync_cluster<kClusterSize>();
  }

  __device__ __forceinline__ void load(int col) {
    for (int k = 0; k < arguments.k; k += kTileK) {
      pipeline.fill(TileA::kBytes + TileB::kBytes, [&](int stage) {
        Stage& tiles = pipeline.storage(stage);
        const Origin of_b = kVariant == kMnMajorB ? Origin{k, col} : Origin{col, k};
        tma_load(TileA(tiles.a), arguments.a, pipeline.full(stage), {row, k});
        tma_load_multicast<kClusterSize>(TileB(tiles.b), arguments.b, pipeline.full(stage), of_b);
      });
    }
  }

  // Each stage's result is added to an FP32 total, which FP8's short accumulator needs.
  __device__ __forceinline__ WarpAccumulator multiply() {
    WarpAccumulator total{};
    for (int k = 0; k < arguments.k; k += kTileK) {
      const int stage = pipeline.wait_full();
      const TileA a(pipeline.storage(stage).a);
      const TileB b(pipeline.storage(stage).b);
      WarpgroupRows<A, kTileK, kVariant == kRegisterA> rows;
      rows.load(a, warp);
      WarpAccumulator partial;
      fence_mma_registers();
      if constexpr (kVariant == kMnMajorB) {
        start_mma<kTileK>(kOverwrite, partial, rows.for_warpgroup(a, warp), mn_major(b));
      } else {
        start_mma<kTileK>(kOverwrite, partial, rows.for_warpgroup(a, warp), k_major(b));
      }
      wait_for_mmas<0>(partial);
      pipeline.release(stage);
      total.for_each([&](float& sum, int i, int j) { sum += partial(i, j); });
    }
    return total;
  }

  __device__ __forceinline__ void store(const WarpAccumulator& total, int col) {
    constexpr int kBarrier = 1;
    const TileD d(shared.d);
    if (threadIdx.x == 0) ptx::tma_store_wait<0>();  // for the previous tile
    __syncwarp();
    ptx::barrier_sync(kBarrier, kConsumers);
    d.from(warp * kWarpRows).store(total);
    ptx::fence_proxy_async();
    ptx::barrier_sync(kBarrier, kConsumers);
    if (threadIdx.x == 0) tma_store(d, arguments.d, {row, col});
    __syncwarp();
  }
};

// The grid has a block for every kTileM rows, rounded up to whole clusters.
template <class Gemm>
__global__ void __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Arguments arguments) {
  Gemm{arguments}.run();
}

}  // namespace tile_gemm
