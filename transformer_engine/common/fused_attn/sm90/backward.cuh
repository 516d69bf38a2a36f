// The backward kernel: one persistent block for each multiprocessor.
//
// A block keeps 128 keys while the producer warp streams the tiles of Q and dO that see them. Each
// of the two consumer warpgroups owns 64 of the keys, and computes in a step
//
//   P^T  = exp2(K Q^T scale - lse)           dV += P^T dO
//   dS^T = P^T (V dO^T - rowsum(dO O))       dK += dS^T Q
//
// dQ = dS K needs the dS of both. Each computes half of it one step late, so that neither waits
// for the other, and adds that to the sum of all blocks by FP32 atomics.
#pragma once

#include "fused_attn/pipeline.cuh"
#include "fused_attn/sm90/products.cuh"
#include "fused_attn/softmax.cuh"

namespace te::attn::sm90 {

template <class T, class Traits>
struct BackwardBlock {
  static constexpr int kWidth = Traits::kWidth, kKeys = kBlock, kQueries = Traits::kQueries;
  static constexpr int kPart = Traits::kPart, kSlots = Traits::kSlots;
  static constexpr int kKeySlots = Traits::kKeySlots, kValueSlots = Traits::kValueSlots;
  static constexpr int kConsumerWarps = kConsumers / 32;

  using KeyTile = Tile<kKeys, kWidth>;
  using QueryTile = Tile<kQueries, kWidth>;
  using GradientTile = Tile<kKeys, kQueries>;
  using Weights = Sums<kWarpRows, kPart>;

  // The warpgroups share out a tile of dQ in squares, which lie across it or down it. The last may
  // overlap the one before.
  static constexpr int kSide = kGroupRows, kAcross = (kWidth + kSide - 1) / kSide;
  static constexpr int kSquares = kQueries / kSide * kAcross;
  static_assert(kAcross == 1 || kQueries == kSide);
  using Square = Sums<kWarpRows, kSide>;

  struct alignas(16) Step {
    int query, pattern;
    uint32_t tile;  // in the workspace
    int turn;
  };

  struct Shared {
    typename KeyTile::Storage k[kKeySlots], v[kValueSlots];
    typename GradientTile::Storage ds[2];
    typename QueryTile::Storage streamed[kSlots];
    float terms[kSlots][kQueries];
    Step steps[kSlots];  // beside each Q
    Control<kSlots, kKeySlots, 4> control;
    RingBarriers<kValueSlots> values;
    RingBarriers<2> gradients;
    int step_counts[kKeySlots];  // beside each K
  };
  static_assert(sizeof(Shared) <= kSharedLimit, "the tiles do not fit SM90's shared memory");

  const BackwardArguments& arguments;
  Shared& shared = shared_memory<Shared>();
  Ring<KeyTile, kKeySlots> keys{shared.k, shared.control.resident};
  Ring<KeyTile, kValueSlots> values{shared.v, shared.values};
  Ring<QueryTile, kSlots> ring{shared.streamed, shared.control.streamed};
  Ring<GradientTile, 2> written{shared.ds, shared.gradients}, read{shared.ds, shared.gradients};
  const int warp = uniform(threadIdx.x / 32) - kGroupThreads / 32;

  __device__ __forceinline__ void run() {
    if (threadIdx.x == 0) {
      shared.values.init(kConsumers);
      shared.gradients.init(kConsumers, kConsumers);
    }
    shared.control.init(kConsumers);
    if (warp < 0) {
      ptx::shrink_registers<40>();
      if (warp == -1) produce();
    } else {
      ptx::grow_registers<232>();
      shared.control.consume(keys, [&](const Work& work) { differentiate(work); });
    }
  }

  // The tiles of one head's queries that see the keys, from the last: under a causal mask all
  // keys see that one, so they can take their turns at dQ without delay.
  struct Steps {
    static constexpr int kParts = kBlock / kQueries;
    const BlockLists& lists;
    const Work& work;
    int64_t list;
    int first, count;

    __device__ Steps(const Batch& batch, const Work& work, int head)
        : lists(batch.lists), work(work), list(lists.list(work.plane, head, work.row)) {
      first = static_cast<unsigned>(work.seen.begin) / kQueries;
      count = static_cast<unsigned>(work.seen.end + kQueries - 1) / kQueries - first;
      if (!lists.sparse()) return;
      count = kParts * lists.counts[list];
      if (count > 0 && (*this)[count - 1].query >= work.queries.length) --count;
    }

    __device__ Step operator[](unsigned i) const {
      if (!lists.sparse()) {
        const int query = (first + i) * kQueries;
        return {query, Visit::kWhole, 0, work.mask.tiles_before(work.row, kKeys, query)};
      }
      const int64_t entry = list * lists.width + i / kParts;
      const Visit visit = lists.visits[entry];
      return {visit.block * kBlock + int(i % kParts) * kQueries, visit.pattern, 0,
              lists.turns ? lists.turns[entry] : 0};
    }
  };

  __device__ __forceinline__ void produce() {
    const Batch& batch = arguments.batch;
    Producer producer(shared.control.producer);
    shared.control.template produce<kKeys, true>(batch, keys, [&](const Work& work) {
      const int first_head = work.head * arguments.members;
      int count = 0;
#pragma unroll 1
      for (int i = 0; i < arguments.members; ++i) count += Steps(batch, work, first_head + i).count;
      if (lane_index() == 0) shared.step_counts[keys.latest()] = count;

      const auto of_keys = [&](const TensorMap& map) {
        return Source{map, work.plane, int(unsigned(first_head) / batch.group), work.keys.start,
                      Producer::length_to_clear(batch.keys, work.keys)};
      };
      producer.load(keys, keys.latest(), of_keys(arguments.k), work.row);
      producer.load(values, values.wait_empty(), of_keys(arguments.v), work.row);
#pragma unroll 1
      for (int i = 0; i < arguments.members; ++i) stream_head(producer, work, first_head + i);
    });
  }

  __device__ __forceinline__ void stream_head(Producer& producer, const Work& work, int head) {
    const Batch& batch = arguments.batch;
    const Steps steps(batch, work, head);
    const uint32_t first_tile = (work.plane * batch.heads + head) * arguments.tiles.per_head +
                                batch.queries.first_tile(work.sequence, kQueries);
#pragma unroll 1
    for (int i = steps.count - 1; i >= 0; --i) {
      Step step = steps[i];
      step.tile = first_tile + static_cast<unsigned>(step.query) / kQueries;
      const auto load = [&](const TensorMap& map, int term) {
        const int slot = ring.wait_empty();
        if (term == 0 && lane_index() == 0) shared.steps[slot] = step;
        const Source source{map, work.plane, head, work.queries.start,
                            Producer::length_to_clear(batch.queries, work.queries)};
        const float* terms = arguments.tiles.terms + (size_t{2} * step.tile + term) * kQueries;
        producer.load(ring, slot, source, step.query,
                      {ptx::shared_address(shared.terms[slot]), terms, 4 * kQueries});
      };
      load(arguments.q, 0);
      load(arguments.dout, 1);
    }
  }

  // A consumer warp's state for one tile of keys.
  struct Keys {
    const Work& work;
    Range unmasked;
    int steps;  // that are left
    GroupRows<kWidth, Traits::kKeysInRegisters> k;
    GroupRows<kWidth, Traits::kValuesInRegisters> v;
    Sums<kWarpRows, kWidth> dk, dv;
    Step late;  // whose dQ is still to come
  };

  __device__ __forceinline__ void differentiate(const Work& work) {
    const int row = work.row + warp * kWarpRows;
    Keys own{work, uniform(work.mask.seen_by_all(row, kWarpRows)),
             uniform(shared.step_counts[keys.latest()])};
    own.k.take(keys[keys.latest()], warp);
    own.v.take(values[values.wait_full()], warp);
    if (Traits::kValuesInRegisters || own.steps == 0) values.release(values.latest());
    if (own.steps > 0) {
      take_step<false>(own);
#pragma unroll 1
      while (own.steps > 0) take_step<true>(own);
      add_dq_alone(own.late);
    }
    keys.release(keys.latest());
    const auto one = [](int) { return 1.0f; };
    const auto scale = [&](int) { return arguments.batch.scale; };
    const int first = work.row + warp * kWarpRows;
    store_rows<T>(own.dv, one, arguments.dv, work.plane, work.head, work.keys, first);
    store_rows<T>(own.dk, scale, arguments.dk, work.plane, work.head, work.keys, first);
  }

  template <bool kAfterAnother>
  __device__ __forceinline__ void take_step(Keys& own) {
    // Where the registers hold only a part of the weights, they have no room for dQ beside it.
    constexpr bool kWithDq = kAfterAnother && kPart == kQueries && kSquares == 2;
    if (kAfterAnother && !kWithDq) add_dq_alone(own.late);
    const int q = ring.wait_full(), dout = ring.wait_full();
    --own.steps;
#pragma unroll 1
    for (int part = 0; part < kQueries; part += kPart) take_part<kWithDq>(own, q, dout, part);
    own.late = shared.steps[q];
    ring.release(q);
    ring.release(dout);
  }

  // The term that came with a slot, for the lane's column j.
  __device__ __forceinline__ float term(int slot, int part, int j) const {
    const float2 pair =
        *reinterpret_cast<const float2*>(&shared.terms[slot][part + Weights::col(j & ~1)]);
    return j % 2 ? pair.y : pair.x;
  }

  template <bool kWithDq>
  __device__ __forceinline__ void take_part(Keys& own, int q, int dout, int part) {
    const bool last_part = part + kPart == kQueries;
    Weights weights, gradients;
    before_products();
    start_product<T, kWidth>(kFresh, weights, own.k.for_group(keys[keys.latest()], warp),
                             along(ring[q], part));
    start_product<T, kWidth>(kFresh, gradients, own.v.for_group(values[values.latest()], warp),
                             along(ring[dout], part));
    const int query = uniform(shared.steps[q].query) + part;
    const int pattern = uniform(shared.steps[q].pattern);

    finish_products<1>(weights);
    if (!own.unmasked.covers(query, kPart)) {
      apply_mask(weights, own.work.mask, own.work.row + warp * kWarpRows, query);
    }
    if (pattern != Visit::kWhole) {
      apply_pattern(weights, arguments.batch.lists.patterns[pattern], warp * kWarpRows,
                    query & (kBlock - 1));
    }
    weights.for_each([&](float& value, int, int j) {
      value = exp2_fast(fmaf(value, arguments.batch.scale_log2, term(q, part, j)));
    });
    pin(weights);
    if (part == 0) written.wait_empty();

    finish_products<0>(gradients);
    if (!Traits::kValuesInRegisters && last_part && own.steps == 0) values.release(values.latest());
    gradients.for_each(
        [&](float& value, int i, int j) { value = weights(i, j) * (value + term(dout, part, j)); });
    auto p = rounded<T>(weights), ds = rounded<T>(gradients);
    const GradientTile shared_ds = written[written.latest()].from(warp * kWarpRows, part);
    TE_UNROLL
    for (int col = 0; col < kPart; col += 16) shared_ds.store(0, col, ds(0, col));

    Square dq;
    if (kWithDq) read.wait_full();
    before_products(p, ds, own.dk, own.dv);
    if (kWithDq) start_square(dq, warp / 4);
    start_product<T, kPart>(kAdding, own.dv, along(p), down(ring[dout], part));
    start_product<T, kPart>(kAdding, own.dk, along(ds), down(ring[q], part));
    if (last_part) {
      ptx::fence_before_copies();
      ptx::mbarrier_arrive(written.full(written.latest()));
    }
    if (kWithDq) {
      wait_for_turn(own.late);
      finish_products<2>(dq);
      read.release(read.latest());
      add_square(dq, warp / 4, own.late);
      end_turn(own.late);
    }
    finish_products<0>(p, ds, own.dk, own.dv);
  }

  __device__ __forceinline__ void add_dq_alone(const Step& step) {
    read.wait_full();
    wait_for_turn(step);
#pragma unroll 1
    for (int square = warp / 4; square < kSquares; square += 2) {
      Square dq;
      before_products();
      start_square(dq, square);
      finish_products<0>(dq);
      add_square(dq, square, step);
    }
    read.release(read.latest());
    end_turn(step);
  }

  __device__ static int row_of(int square) { return kAcross == 1 ? square * kSide : 0; }
  __device__ static int col_of(int square) { return least(square * kSide, kWidth - kSide); }

  __device__ __forceinline__ void start_square(Square& dq, int square) {
    start_product<T, kKeys>(kFresh, dq, down(read[read.latest()], 0, row_of(square)),
                            down(keys[keys.latest()], 0, col_of(square)));
  }

  __device__ __forceinline__ void add_square(Square& dq, int square, const Step& step) {
    const int row = row_of(square) + warp % 4 * kWarpRows;
    float* const sums = arguments.tiles.dq + size_t{step.tile} * (kQueries * kWidth) +
                        (row * kWidth + col_of(square) * 16 + ptx::read_lane() * 4);
    constexpr int kOverlap = kAcross * kSide - kWidth;
    TE_UNROLL
    for (int n = 0; n < kSide / 8; ++n) {
      if (8 * n < kOverlap && square == kSquares - 1) continue;
      ptx::atomic_add_4(sums + n * 128, dq.blocks[0][n]);
    }
  }

  // In the deterministic mode tiles of keys add to a tile of dQ in their order. Blocks take the
  // tiles in that order too, so whatever a warp waits for is running.
  __device__ __forceinline__ void wait_for_turn(const Step& step) {
    if (!arguments.tiles.turns) return;
    const int* const warps_done = arguments.tiles.turns + step.tile;
    ptx::spin_until([&] { return ptx::load_acquire(warps_done) >= step.turn * kConsumerWarps; });
    __syncwarp();
  }

  __device__ __forceinline__ void end_turn(const Step& step) {
    if (!arguments.tiles.turns) return;
    __syncwarp();
    if (lane_index() == 0) ptx::add_release(arguments.tiles.turns + step.tile, 1);
    __syncwarp();
  }
};

template <class T, class Traits>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  BackwardBlock<T, Traits>{arguments}.run();
}

template <class T, class Traits>
Kernel<BackwardArguments> describe_backward() {
  using Block = BackwardBlock<T, Traits>;
  return {backward_kernel<T, Traits>, sizeof(typename Block::Shared), Block::kQueries, Block::kKeys,
          Block::kKeys};
}

}  // namespace te::attn::sm90
