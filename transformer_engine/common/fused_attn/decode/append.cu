// Writes new keys and values into a plain or paged cache, on the host or a GPU.
#include <transformer_engine/decode_attn.h>

#include "runtime/for_each.h"
#include "runtime/tensor.h"

namespace te::attn::decode {
namespace {

// A row is one new token, and an item one element of its keys and then of its values.
template <class Element>
struct Append {
  NVTECacheAppend job;

  TE_HOST_DEVICE static Element& at(const NVTEAttnTensor& tensor, int64_t plane, int64_t row,
                                    uint32_t head, uint32_t col) {
    return static_cast<Element*>(
        tensor.data)[plane * tensor.batch_stride + row * tensor.row_stride +
                     head * tensor.head_stride + col];
  }

  TE_HOST_DEVICE void operator()(uint32_t row, uint32_t item) const {
    const uint32_t tokens = uint32_t(job.tokens), sequence = row / tokens, token = row % tokens;
    const int64_t length = job.lengths[sequence];
    const int64_t room = job.page_size * (job.page_table ? job.table_width : 1);
    const bool fits = length >= 0 && length + tokens <= room;
    if (token == 0 && item == 0) job.new_lengths[sequence] = fits ? int32_t(length + tokens) : -1;
    if (!fits) return;

    const uint32_t position = uint32_t(length) + token, page_size = uint32_t(job.page_size);
    const int64_t page = job.page_table
                             ? job.page_table[sequence * job.table_width + position / page_size]
                             : int64_t{sequence};
    if (page < 0 || page >= job.pages) return;

    const uint32_t key_items = uint32_t(job.kv_heads * job.head_dim);
    const bool is_key = item < key_items;
    const uint32_t index = is_key ? item : item - key_items;
    const uint32_t width = uint32_t(is_key ? job.head_dim : job.head_dim_v);
    const uint32_t head = index / width, col = index % width;
    at(is_key ? job.k_cache : job.v_cache, page, position % page_size, head, col) =
        at(is_key ? job.k : job.v, sequence, token, head, col);
  }
};

void require_count(int64_t count, const char* name) {
  require(count > 0 && count <= INT32_MAX, name, " is ", count,
          "; it must be positive and below 2^31");
}

void append(const NVTECacheAppend& job, NVTEStream stream) {
  require_count(job.batch, "batch");
  require_count(job.tokens, "tokens");
  require_count(job.batch * job.tokens, "batch x tokens");
  require_count(job.kv_heads, "kv_heads");
  require_count(job.head_dim, "head_dim");
  require_count(job.head_dim_v, "head_dim_v");
  const int64_t items = job.kv_heads * (job.head_dim + job.head_dim_v);
  require_count(items, "kv_heads x (head_dim + head_dim_v)");
  require_count(job.pages, "pages");
  require_count(job.page_size, "page_size");
  if (job.page_table) {
    require_count(job.table_width, "table_width");
    require_count(job.table_width * job.page_size, "table_width x page_size");
  } else {
    require(job.pages >= job.batch, "pages is ", job.pages, ", too few for a batch of ", job.batch);
  }
  const int size = job.element_size;
  require(size == 2 || size == 4, "element_size is ", size, "; it must be 2 or 4");
  for (const NVTEAttnTensor& tensor : {job.k, job.v, job.k_cache, job.v_cache}) {
    require(tensor.data && is_aligned(tensor.data, size),
            "the data of k, v, k_cache or v_cache is NULL or not aligned to its elements");
  }
  require(job.lengths && job.new_lengths && job.lengths != job.new_lengths,
          "lengths and new_lengths must be two arrays");
  require(
      is_aligned(job.lengths, 4) && is_aligned(job.new_lengths, 4) && is_aligned(job.page_table, 4),
      "lengths, new_lengths and page_table must be 4-byte aligned");

  const DeviceScope scope(job.device);
  const Queue queue{job.device, stream};
  if (size == 2) {
    for_each(queue, job.batch * job.tokens, items, Append<uint16_t>{job});
  } else {
    for_each(queue, job.batch * job.tokens, items, Append<uint32_t>{job});
  }
}

}  // namespace
}  // namespace te::attn::decode

using namespace te;

NVTEStatus nvte_append_to_cache(const NVTECacheAppend* append, NVTEStream stream) {
  return guarded([&] { attn::decode::append(deref(append, "append"), stream); });
}
