// The passes that clean a caller's block lists, and transpose them for the backward pass. A warp
// writes one list.
#include <algorithm>
#include <climits>

#include "fused_attn/blocks.cuh"
#include "runtime/gpu.h"

namespace te::attn {
namespace {

constexpr int kWarps = 8;
constexpr int kSortedAtOnce = 256;  // blocks of keys

// BlockLists that are being written.
struct Lists {
  int* counts;
  Visit* visits;
  int* turns;
  int heads, blocks, width;
  uint32_t total;  // of lists

  Lists(const NVTEAttnProblem& problem, int64_t rows, int64_t room, bool with_turns,
        Workspace& workspace)
      : heads(int(problem.heads)),
        blocks(int(ceil_div(rows, kBlock))),
        width(int(room)),
        total(uint32_t(problem.batch * heads * blocks)) {
    counts = workspace.take<int>(total);
    visits = workspace.take<Visit>(total * room);
    turns = with_turns ? workspace.take<int>(total * room) : nullptr;
  }

  BlockLists with(const Pattern* patterns) const {
    return {counts, visits, turns, patterns, heads, blocks, width};
  }
  uint32_t grid() const { return uint32_t(ceil_div(total, kWarps)); }
};

Lists lists_by_query(const NVTEAttnProblem& problem, Workspace& workspace) {
  const int64_t room = std::min(problem.list_width, ceil_div(problem.rows_kv, kBlock));
  return {problem, problem.rows_q, room, false, workspace};
}

// However short the lists by query are, all of them may hold the same block of keys.
Lists lists_by_key(const NVTEAttnProblem& problem, Workspace& workspace) {
  const int64_t room = ceil_div(problem.rows_q, kBlock);
  return {problem, problem.rows_kv, room, problem.deterministic != 0, workspace};
}

// The list of this warp.
class Writer {
 public:
  __device__ explicit Writer(const Lists& lists)
      : lists_(lists), index_(blockIdx.x * kWarps + threadIdx.x / 32) {}

  __device__ bool is_spare() const { return index_ >= lists_.total; }
  __device__ int block() const { return index_ % lists_.blocks; }
  __device__ int head() const { return index_ / lists_.blocks % lists_.heads; }
  __device__ int plane() const { return index_ / lists_.blocks / lists_.heads; }

  // The blocks of columns that the mask leaves to this block of rows.
  __device__ Range within_reach(const Batch& batch, bool transposed) const {
    const Mask mask =
        Mask::of(batch.window, batch.queries.span(plane()).length, batch.keys.span(plane()).length);
    const Range seen =
        (transposed ? mask.transposed() : mask).seen_by_any(block() * kBlock, kBlock);
    return {seen.begin / kBlock, (seen.end + kBlock - 1) / kBlock};
  }

  // Appends the visits of the lanes that have one, in their order.
  __device__ void append(bool present, Visit visit, int turn = 0) {
    const unsigned lanes = __ballot_sync(kWholeWarp, present);
    const int before = __popc(lanes & ((1u << lane_index()) - 1));
    const int64_t place = int64_t{index_} * lists_.width + count_ + before;
    if (present) lists_.visits[place] = visit;
    if (present && lists_.turns) lists_.turns[place] = turn;
    count_ += __popc(lanes);
  }

  __device__ void finish() const {
    if (lane_index() == 0) lists_.counts[index_] = count_;
  }

 private:
  const Lists& lists_;
  uint32_t index_;
  int count_ = 0;
};

// A counting sort: each block of keys notes the first entry that names it.
__global__ void __launch_bounds__(32 * kWarps)
    sort_lists_kernel(const __grid_constant__ Lists lists, const Batch batch,
                      const NVTEAttnBlocks given, int given_width, int patterns) {
  constexpr int kNone = INT_MAX;
  __shared__ int first_entries[kWarps][kSortedAtOnce];
  int* const first_entry = first_entries[threadIdx.x / 32];
  Writer writer(lists);
  if (writer.is_spare()) return;
  const int64_t list =
      writer.plane() * given.batch_stride + writer.head() * given.head_stride + writer.block();
  const int count = least(given.counts[list], given_width);
  const auto pattern_of = [&](int entry) {
    return given.pattern_indices ? given.pattern_indices[list * given_width + entry]
                                 : Visit::kWhole;
  };

  const Range reach = writer.within_reach(batch, false);
  for (int begin = reach.begin; begin < reach.end; begin += kSortedAtOnce) {
    const int size = least(reach.end - begin, kSortedAtOnce);
    for (int i = lane_index(); i < size; i += 32) first_entry[i] = kNone;
    __syncwarp();
    for (int entry = lane_index(); entry < count; entry += 32) {
      const int block = given.indices[list * given_width + entry], pattern = pattern_of(entry);
      if (block >= begin && block < begin + size && pattern >= Visit::kWhole &&
          pattern < patterns) {
        atomicMin(&first_entry[block - begin], entry);
      }
    }
    __syncwarp();
    for (int first = 0; first < size; first += 32) {
      const int i = first + lane_index(), entry = i < size ? first_entry[i] : kNone;
      writer.append(entry != kNone, {begin + i, entry != kNone ? pattern_of(entry) : 0});
    }
  }
  writer.finish();
}

// Where `block` stands among `count` rising visits, or -1.
__device__ int find(const Visit* visits, int count, int block) {
  for (int low = 0, high = count; low < high;) {
    const int middle = (low + high) / 2, found = visits[middle].block;
    if (found == block) return middle;
    found < block ? low = middle + 1 : high = middle;
  }
  return -1;
}

// A block of keys looks itself up in the list of each block of queries. Its place there is its
// turn.
__global__ void __launch_bounds__(32 * kWarps)
    transpose_lists_kernel(const __grid_constant__ Lists lists, const Batch batch,
                           const BlockLists by_query) {
  Writer writer(lists);
  if (writer.is_spare()) return;
  const Range reach = writer.within_reach(batch, true);
  for (int first = reach.begin; first < reach.end; first += 32) {
    const int block = first + lane_index();
    const int64_t list = by_query.list(writer.plane(), writer.head(), block * kBlock);
    const Visit* const visits = by_query.visits + list * by_query.width;
    const int turn = block < reach.end ? find(visits, by_query.counts[list], writer.block()) : -1;
    writer.append(turn >= 0, {block, turn >= 0 ? visits[turn].pattern : 0}, turn);
  }
  writer.finish();
}

// A thread block takes a pattern, and a thread one of its rows.
__global__ void __launch_bounds__(kBlock)
    transpose_patterns_kernel(const Pattern* from, Pattern* to) {
  for (int word = 0; word < kBlock / 32; ++word) {
    const uint32_t bits = from[blockIdx.x].rows[threadIdx.x][word];
    uint32_t column = 0;
    for (int bit = 0; bit < 32; ++bit) {
      const uint32_t rows = __ballot_sync(kWholeWarp, bits >> bit & 1);
      if (bit == lane_index()) column = rows;
    }
    to[blockIdx.x].rows[32 * word + lane_index()][threadIdx.x / 32] = column;
  }
}

}  // namespace

void reserve_lists(const NVTEAttnProblem& problem, bool backward, Workspace& workspace) {
  if (problem.list_width == 0) return;
  lists_by_query(problem, workspace);
  if (!backward) return;
  lists_by_key(problem, workspace);
  workspace.take<Pattern>(problem.patterns);
}

BlockLists prepare_lists(const NVTEAttnProblem& problem, const NVTEAttnBlocks& given,
                         const Batch& batch, bool backward, Workspace& workspace,
                         cudaStream_t stream) {
  if (problem.list_width == 0) return {};
  const auto* const patterns = reinterpret_cast<const Pattern*>(given.patterns);
  const Lists by_query = lists_by_query(problem, workspace);
  sort_lists_kernel<<<by_query.grid(), 32 * kWarps, 0, stream>>>(
      by_query, batch, given, int(problem.list_width), int(problem.patterns));
  check_launch("the attention's sort_lists_kernel");
  if (!backward) return by_query.with(patterns);

  const Lists by_key = lists_by_key(problem, workspace);
  transpose_lists_kernel<<<by_key.grid(), 32 * kWarps, 0, stream>>>(by_key, batch,
                                                                    by_query.with(patterns));
  Pattern* const transposed = workspace.take<Pattern>(problem.patterns);
  if (problem.patterns > 0) {
    transpose_patterns_kernel<<<uint32_t(problem.patterns), kBlock, 0, stream>>>(patterns,
                                                                                 transposed);
  }
  check_launch("a pass that transposes the attention's block lists");
  return by_key.with(transposed);
}

}  // namespace te::attn
