// The producer-consumer pipeline of a warp-specialized kernel (SM90 and SM120).
//
// A pipeline is a circular buffer of stages in shared memory. Each stage has two mbarriers: `full`
// completes when the producer's data has arrived, and `empty` when every consumer has released it.
#pragma once

#include "ptx/sync.cuh"
#include "tile/warp.cuh"

namespace te::tile {

template <int kStages>
struct PipelineBarriers {
  uint64_t full[kStages], empty[kStages];

  // Called by one thread. The counts are threads, not warps: compute-sanitizer's racecheck reports
  // hazards unless every lane arrives itself.
  __device__ void init(int consumers, int producers = 32) {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::mbarrier_init(ptx::shared_address(&full[stage]), producers);
      ptx::mbarrier_init(ptx::shared_address(&empty[stage]), consumers);
    }
  }
};

// The producer calls this between wait_empty() and the TMA loads that overwrite the stage.
//
// A consumer's release can overtake its last ldmatrix, and so could the load. Without this fence up
// to 30% of long causal attention calls had a few wrong rows on an H100, and racecheck saw nothing.
__device__ __forceinline__ void fence_before_refill() { ptx::fence_proxy_async(); }

// Stands in for a tile where a stage is a plain struct, such as several tiles and their scales.
template <class Contents>
struct StageOf {
  using Storage = Contents;
};

// One warp's position in a pipeline. All lanes make each call. Every consumer warp must wait for
// and release every stage, in order.
template <class Tile, int kStages>
class Pipeline {
 public:
  __device__ Pipeline(typename Tile::Storage (&tiles)[kStages], PipelineBarriers<kStages>& barriers)
      : tiles_(tiles), barriers_(barriers) {}

  // These wait for the next stage and return its index: a consumer until the stage holds data, and
  // the producer until it may be overwritten.
  __device__ int wait_full() { return advance(barriers_.full, parity_); }
  __device__ int wait_empty() { return advance(barriers_.empty, parity_ ^ 1); }

  // The stage that the last wait returned.
  __device__ int latest() const { return latest_; }

  // Tells the producer that this warp has finished reading a stage.
  __device__ void release(int stage) { ptx::mbarrier_arrive(empty(stage)); }

  // The producer's step. Waits for an empty stage, and then one lane calls start_loads(stage). Its
  // TMA loads must bring `bytes` bytes in all, and complete on full(stage).
  template <class StartLoads>
  __device__ __forceinline__ void fill(int bytes, const StartLoads& start_loads) {
    const int stage = wait_empty();
    fence_before_refill();
    if (ptx::elect_one()) {
      ptx::mbarrier_expect_tx(full(stage), bytes);
      start_loads(stage);
    }
    ptx::mbarrier_arrive(full(stage));
  }

  __device__ Tile operator[](int stage) const { return Tile(tiles_[stage]); }
  __device__ typename Tile::Storage& storage(int stage) const { return tiles_[stage]; }

  // The shared addresses of a stage's mbarriers.
  __device__ uint32_t full(int stage) const { return ptx::shared_address(&barriers_.full[stage]); }
  __device__ uint32_t empty(int stage) const {
    return ptx::shared_address(&barriers_.empty[stage]);
  }

 private:
  __device__ int advance(uint64_t* barriers, uint32_t parity) {
    const int stage = kStages == 1 ? 0 : next_;
    ptx::mbarrier_wait(ptx::shared_address(barriers + stage), parity);
    next_ = stage + 1 == kStages ? 0 : stage + 1;
    parity_ ^= next_ == 0;
    return latest_ = stage;
  }

  typename Tile::Storage* tiles_;
  PipelineBarriers<kStages>& barriers_;
  int next_ = 0, latest_ = 0;
  uint32_t parity_ = 0;
};

// Ping-pong scheduling of two consumer warpgroups: one issues MMAs while the other does its softmax
// or epilogue. It uses the named barriers 1 and 2, and does nothing unless kEnabled.
template <bool kEnabled>
struct PingPong {
  int warpgroup;  // 0 or 1

  // These two enclose the instructions that issue MMAs.
  __device__ void wait_turn() const {
    if (kEnabled) ptx::barrier_sync(1 + warpgroup, 2 * kWarpgroupThreads);
  }
  __device__ void pass_turn() const {
    if (kEnabled) ptx::barrier_arrive(2 - warpgroup, 2 * kWarpgroupThreads);
  }

  // These two enclose all the turns. Warpgroup 0 gets the first turn, and absorbs the last pass.
  __device__ void start() const {
    if (warpgroup == 1) pass_turn();
  }
  __device__ void finish() const {
    if (warpgroup == 0) wait_turn();
  }
};

}  // namespace te::tile
