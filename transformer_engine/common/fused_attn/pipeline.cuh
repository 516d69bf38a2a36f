// How the producer warp feeds the consumer warps: rings of tiles, and descriptions of work.
#pragma once

#include "fused_attn/tile.cuh"
#include "ptx/tma.cuh"

namespace te::attn {

template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ __align__(1024) uint4 memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// Every lane arrives, not one for its warp: compute-sanitizer's racecheck follows nothing less.
template <int kSlots>
struct RingBarriers {
  uint64_t full[kSlots], empty[kSlots];

  __device__ void init(int consumers, int producers = 32) {
    for (int slot = 0; slot < kSlots; ++slot) {
      ptx::mbarrier_init(ptx::shared_address(&full[slot]), producers);
      ptx::mbarrier_init(ptx::shared_address(&empty[slot]), consumers);
    }
  }
};

// One warp's position in a ring. Every consumer warp waits for and releases every slot, in order.
template <class Tile, int kSlots>
class Ring {
 public:
  __device__ Ring(typename Tile::Storage (&tiles)[kSlots], RingBarriers<kSlots>& barriers)
      : tiles_(tiles), barriers_(barriers) {}

  __device__ int wait_full() { return advance(barriers_.full, parity_); }
  __device__ int wait_empty() { return advance(barriers_.empty, parity_ ^ 1); }

  // The slot of the last wait.
  __device__ int latest() const { return latest_; }

  __device__ void release(int slot) {
    ptx::mbarrier_arrive(ptx::shared_address(&barriers_.empty[slot]));
  }

  __device__ Tile operator[](int slot) const { return Tile(tiles_[slot]); }
  __device__ typename Tile::Storage& storage(int slot) const { return tiles_[slot]; }
  __device__ uint32_t full(int slot) const { return ptx::shared_address(&barriers_.full[slot]); }

 private:
  __device__ int advance(uint64_t* barriers, uint32_t parity) {
    const int slot = kSlots == 1 ? 0 : slot_;
    ptx::mbarrier_wait(ptx::shared_address(barriers + slot), parity);
    slot_ = slot + 1 == kSlots ? 0 : slot + 1;
    parity_ ^= slot_ == 0;
    return latest_ = slot;
  }

  typename Tile::Storage* tiles_;
  RingBarriers<kSlots>& barriers_;
  int slot_ = 0, latest_ = 0;
  uint32_t parity_ = 0;
};

// One tile of queries in the forward pass, or of keys in the backward pass.
struct Work {
  static constexpr int kNoMore = -1;
  int plane, head;  // or kNoMore
  int sequence, row;
  Span queries, keys;
  Mask mask;   // its rows are the tile's
  Range seen;  // the columns that the tile sees
};

// The rows of one head of one sequence.
struct Source {
  const TensorMap& map;
  int plane, head, start;
  int length;  // rows from here on must arrive as zeros
};

// Bytes that travel as they are, such as the FP32 values beside a tile.
struct Attachment {
  uint32_t to;
  const void* from;
  int bytes;
};

// The whole warp runs these functions.
class Producer {
 public:
  __device__ explicit Producer(uint64_t& own_barrier)
      : own_barrier_(ptx::shared_address(&own_barrier)) {}

  // Takes the grid's next tile, which is of keys if kTransposed.
  template <int kRows, bool kTransposed>
  __device__ static Work next_work(const Batch& batch) {
    const Sequences& tiled = kTransposed ? batch.keys : batch.queries;
    while (true) {
      const uint32_t index = uniform(lane_index() == 0 ? atomicAdd(batch.taken, 1) : 0);
      if (index >= batch.order.count()) return {Work::kNoMore};
      const auto [plane, head, tile] = batch.order[index];
      const auto [sequence, row] = tiled.locate(plane, tile, kRows);
      const Span queries = batch.queries.span(sequence), keys = batch.keys.span(sequence);
      if (row >= (kTransposed ? keys : queries).extent) continue;
      Mask mask = Mask::of(batch.window, queries.length, keys.length);
      if (kTransposed) mask = mask.transposed();
      return {plane, head, sequence, row, queries, keys, mask, mask.seen_by_any(row, kRows)};
    }
  }

  // Past the tensor's end the copy engine gives zeros by itself.
  __device__ static int length_to_clear(const Sequences& sequences, Span span) {
    return span.start + span.length < sequences.rows ? span.length : Window::kUnbounded;
  }

  // Fills an empty slot whose barrier is `full`. The fence is explained below.
  __device__ static void copy(uint32_t full, const Attachment& first,
                              const Attachment& second = {}) {
    ptx::fence_before_copies();
    if (ptx::elect_one()) {
      ptx::mbarrier_expect(full, first.bytes + second.bytes);
      if (first.bytes) ptx::bulk_load(first.to, first.from, first.bytes, full);
      if (second.bytes) ptx::bulk_load(second.to, second.from, second.bytes, full);
    }
    ptx::mbarrier_arrive(full);
  }

  // Fills an empty slot with the rows from `row`.
  //
  // Behind a sequence lie its neighbour or padding, which may hold NaN, and a weight of 0 does not
  // cancel that. Such a tile goes to the producer first, which clears those rows and passes it on.
  template <class Tile, int kSlots>
  __device__ void load(Ring<Tile, kSlots>& ring, int slot, const Source& source, int row,
                       const Attachment& attachment = {}) {
    // A consumer's release can overtake its last ldmatrix, and so could the copy. Without this
    // fence up to 30% of long causal calls had a few wrong rows on an H100, and racecheck saw
    // nothing.
    ptx::fence_before_copies();
    const int kept = most(source.length - row, 0);
    const uint32_t barrier = kept < Tile::kRows ? own_barrier_ : ring.full(slot);
    if (ptx::elect_one()) {
      ptx::mbarrier_expect(barrier, Tile::kBytes);
      TE_UNROLL
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        ptx::tma_load_4d(ring[slot].address + panel * Tile::kPanelBytes, &source.map, barrier,
                         panel * Tile::kPanel, source.start + row, source.head, source.plane);
      }
      if (attachment.bytes) {
        ptx::mbarrier_expect(ring.full(slot), attachment.bytes);
        ptx::bulk_load(attachment.to, attachment.from, attachment.bytes, ring.full(slot));
      }
    }
    ptx::mbarrier_arrive(barrier);
    if (kept >= Tile::kRows) return;

    ptx::mbarrier_wait(own_barrier_, own_parity_);
    own_parity_ ^= 1;
#pragma unroll 1
    for (int i = kept * Tile::kRowBytes / 16 + lane_index(); i < Tile::kPanelBytes / 16; i += 32) {
      TE_UNROLL
      for (auto& panel : ring.storage(slot).panels) panel[i] = {};
    }
    ptx::fence_before_copies();  // wgmma reads as the copy engine does
    ptx::mbarrier_arrive(ring.full(slot));
  }

 private:
  uint32_t own_barrier_, own_parity_ = 0;
};

// The rows that a tile of queries reads.
struct ForwardSources {
  // Stray rows of Q reach no other row, and those of K are masked.
  static constexpr int kAsTheyAre = Window::kUnbounded;
  Source q, k, v;

  __device__ ForwardSources(const ForwardArguments& arguments, const Work& work)
      : q{arguments.q, work.plane, work.head, work.queries.start, kAsTheyAre},
        k{arguments.k, work.plane, int(unsigned(work.head) / arguments.batch.group),
          work.keys.start, kAsTheyAre},
        v{arguments.v, work.plane, k.head, work.keys.start,
          Producer::length_to_clear(arguments.batch.keys, work.keys)} {}
};

// Makes the two consumer warpgroups use the tensor cores in turn, if kTaken.
template <bool kTaken>
struct Turns {
  int group;

  __device__ void take() const {
    if (kTaken) ptx::barrier_sync(1 + group, kConsumers);
  }
  __device__ void pass() const {
    if (kTaken) ptx::barrier_arrive(2 - group, kConsumers);
  }
  __device__ void open() const {
    if (group == 1) pass();
  }
  __device__ void close() const {
    if (group == 0) take();
  }
};

// The barriers and work descriptions of a block that holds a resident tile and streams others
// past it. A description is published by the arrival of its resident tile. There are more of them
// than of those tiles, since consumers release a tile before they are done with its description.
template <int kSlots, int kResident = 1, unsigned kDescriptions = 2>
struct Control {
  RingBarriers<kResident> resident;
  RingBarriers<kSlots> streamed;
  uint64_t producer;
  Work work[kDescriptions];

  // Observers are threads that follow the work but read no tiles.
  __device__ void init(int consumers, int observers = 0) {
    if (threadIdx.x == 0) {
      resident.init(consumers + observers);
      streamed.init(consumers);
      ptx::mbarrier_init(ptx::shared_address(&producer), 32);
      ptx::fence_before_copies();
    }
    __syncthreads();
  }

  // The producer's loop. body(work) must load the resident tile, which is empty by then.
  template <int kRows, bool kTransposed, class Resident, class Body>
  __device__ __forceinline__ void produce(const Batch& batch, Resident& ring, const Body& body) {
    for (int turn = 0;; turn = (turn + 1) % kDescriptions) {
      const Work next = Producer::next_work<kRows, kTransposed>(batch);
      ring.wait_empty();
      if (lane_index() == 0) work[turn] = next;
      __syncwarp();
      if (next.plane == Work::kNoMore) break;
      body(work[turn]);
    }
    ptx::mbarrier_arrive(ring.full(ring.latest()));
  }

  // A consumer's next work, or null. Its `turn` starts at 0.
  template <class Resident>
  __device__ __forceinline__ const Work* next(Resident& ring, int& turn) {
    ring.wait_full();
    const Work* const described = &work[turn];
    turn = (turn + 1) % kDescriptions;
    return uniform(described->plane) == Work::kNoMore ? nullptr : described;
  }

  // A consumer's loop. body(work) must release the resident tile.
  template <class Resident, class Body>
  __device__ __forceinline__ void consume(Resident& ring, const Body& body) {
    for (int turn = 0;; turn = (turn + 1) % kDescriptions) {
      ring.wait_full();
      if (uniform(work[turn].plane) == Work::kNoMore) return;
      body(work[turn]);
    }
  }
};

}  // namespace te::attn
