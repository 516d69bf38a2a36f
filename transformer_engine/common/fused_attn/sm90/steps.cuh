// The order of a forward kernel's work, whatever the format of its tiles.
//
// Each of the two consumer warpgroups owns 64 queries. A step starts the scores of one tile of keys
// together with the last tile's P V, and takes the exponentials under that second product. The
// steps run on from one tile of queries into the next, so writing an output leaves no gap on the
// tensor cores.
//
// A Block has the rings `keys` and `values`, a warp's `weights`, `out` and `softmax`, and:
//   take_queries()             sets `work` and its count of `steps`, or returns false
//   start_scores(scores, k)    start_output(v)
//   weigh_first(scores, k)     restarts the softmax, and releases k
//   round(scores)              makes the weights
//   continue_tile()            a whole step that is not the first of its work
//   write_early(work, softmax) whatever needs no `out`; write(work, softmax) does the rest
#pragma once

#include "fused_attn/results.cuh"
#include "fused_attn/sm90/products.cuh"

namespace te::attn::sm90 {

template <class Block, class Scores>
__device__ __forceinline__ void start_both(Block& block, Scores& scores, int k, int v) {
  block.turns.take();
  before_products(block.weights, block.out);
  block.start_scores(scores, k);
  block.start_output(v);
  block.turns.pass();
}

template <class Block>
__device__ __forceinline__ void start_first_tile(Block& block) {
  typename Block::Scores scores;
  const int k = block.keys.wait_full();
  block.turns.take();
  before_products();
  block.start_scores(scores, k);
  block.turns.pass();
  finish_products<0>(scores);
  block.weigh_first(scores, k);
  block.round(scores);
}

template <class Block>
__device__ __forceinline__ void change_tile(Block& block, const Work& done) {
  typename Block::Scores scores;
  const int v = block.values.wait_full(), k = block.keys.wait_full();
  start_both(block, scores, k, v);
  auto finished = block.softmax;
  finish_products<1>(scores);
  block.weigh_first(scores, k);
  block.write_early(done, finished);
  finish_products<0>(block.weights, block.out);
  block.values.release(v);
  block.round(scores);
  block.write(done, finished);
  block.out = {};
}

template <class Block>
__device__ __forceinline__ void finish_last_tile(Block& block, const Work& done) {
  const int v = block.values.wait_full();
  before_products(block.weights, block.out);
  block.start_output(v);
  block.write_early(done, block.softmax);
  finish_products<0>(block.weights, block.out);
  block.write(done, block.softmax);
}

template <class Block>
__device__ __forceinline__ void take_steps(Block& block) {
  if (!block.take_queries()) return;
  start_first_tile(block);
  while (true) {
#pragma unroll 1
    for (; block.steps > 1; --block.steps) block.continue_tile();
    const Work& done = *block.work;
    if (!block.take_queries()) return finish_last_tile(block, done);
    change_tile(block, done);
  }
}

template <class Block>
__device__ __forceinline__ void run_forward(Block& block) {
  if (threadIdx.x == 0) block.shared.values.init(kConsumers);
  block.shared.control.init(kConsumers);
  if (block.warp < 0) {
    ptx::shrink_registers<40>();
    if (block.warp == -1) block.produce();
  } else {
    ptx::grow_registers<232>();
    block.turns.open();
    take_steps(block);
    block.turns.close();
  }
}

}  // namespace te::attn::sm90
