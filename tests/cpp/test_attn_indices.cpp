// The two passes that guard attention against malformed indices, on the host and on a GPU.
#include <transformer_engine/attn_indices.h>
#include <transformer_engine/decode_attn.h>

#include <numeric>

#include "tensors.h"

namespace {

using Ints = std::vector<int>;

int* ints(const Buffer& buffer) { return static_cast<int*>(buffer.data()); }

// Runs the check on results of every element size. Returns 1 for each plane that became NaN. The
// rest of such a plane, and the gaps between its heads, must stay as they were.
Ints rejected_planes(const NVTEAttnIndices& indices) {
  constexpr int kRows = 11, kHeads = 3, kWidth = 37, kPitch = 40, kPlane = kRows * kHeads * kPitch;
  const int planes = indices.queries.cu_seqlens ? 1 : int(indices.batch);
  std::vector<Buffer> buffers;
  std::vector<NVTEAttnResult> results;
  for (const int size : {2, 4, 8}) {
    buffers.emplace_back(indices.device, std::vector<uint8_t>(planes * kPlane * size));
    results.push_back(
        {{buffers.back().data(), kPlane, kPitch, kRows * kPitch}, kRows, kHeads, kWidth, size});
  }
  EXPECT_OK(nvte_attn_check_indices(&indices, results.data(), 3, nullptr));
  Ints rejected;
  for (int plane = 0; plane < planes; ++plane) {
    rejected.push_back(buffers[0].read()[2 * plane * kPlane] != 0);
  }
  for (int i = 0; i < 3; ++i) {
    std::vector<uint8_t> expected;
    for (int element = 0; element < planes * kPlane; ++element) {
      const bool is_nan = rejected[element / kPlane] && element % kPitch < kWidth;
      expected.insert(expected.end(), results[i].element_size, is_nan ? 0xFF : 0);
    }
    EXPECT_TRUE(buffers[i].read() == expected) << "result " << i;
  }
  return rejected;
}

// The other side is well formed.
Ints rejected_by_lengths(int device, const Ints& starts, const Ints& lengths, int longest = 50) {
  const int batch = int(starts.empty() ? lengths.size() : starts.size() - 1);
  const Buffer cu_seqlens(device, starts), used(device, lengths);
  const Buffer zeros(device, Ints(starts.size()));
  const NVTEAttnSide given{50, longest, ints(cu_seqlens), ints(used)};
  const NVTEAttnSide other{50, 50, ints(zeros), nullptr};
  const Ints rejected = rejected_planes({device, batch, 2, given, other, 0, 0, {}});
  EXPECT_EQ(rejected_planes({device, batch, 2, other, given, 0, 0, {}}), rejected);
  return rejected;
}

void expect_lengths_checked(int device) {
  EXPECT_EQ(rejected_by_lengths(device, {}, {0, -1, 50, 51, INT32_MIN}), (Ints{0, 1, 0, 1, 1}));
  EXPECT_EQ(rejected_by_lengths(device, {0, 7, 7, 49}, {}, 42), Ints{0});
  EXPECT_EQ(rejected_by_lengths(device, {0, 7, 7, 50}, {7, 0, 9}, 9), Ints{0});
  EXPECT_EQ(rejected_by_lengths(device, {0, 7, 7, 49}, {}, 41), Ints{1});
  EXPECT_EQ(rejected_by_lengths(device, {0, 7, 7, 50}, {7, 1, 9}), Ints{1});
  for (const Ints& starts : {Ints{0, 9, 8, 50}, Ints{-1, 9, 50}, Ints{0, 9, 51}, Ints{7, 9, 34},
                             Ints{0, INT32_MAX, INT32_MIN}}) {
    EXPECT_EQ(rejected_by_lengths(device, starts, {}), Ints{1});
  }
  Ints many(700);  // more sequences than a block has threads
  EXPECT_EQ(rejected_by_lengths(device, many, {}), Ints{0});
  many[698] = 1;
  EXPECT_EQ(rejected_by_lengths(device, many, {}), Ints{1});
}

// Each sequence has 5 blocks of queries, 3 of keys, and more lists than a block has threads.
void expect_lists_checked(int device) {
  constexpr int kBatch = 7, kHeads = 60, kLists = kHeads * 5, kWidth = 3, kPatterns = 2;
  Ints counts(kBatch * kLists, 2), blocks, patterns;
  for (size_t list = 0; list < counts.size(); ++list) {
    blocks.insert(blocks.end(), {2, 0, -9});
    patterns.insert(patterns.end(), {-1, 1, 99});
  }
  const auto last_list = [&](int sequence) { return (sequence + 1) * kLists - 1; };
  counts[last_list(1)] = -1;
  counts[last_list(2)] = kWidth + 1;
  blocks[last_list(3) * kWidth + 1] = 3;
  blocks[last_list(4) * kWidth] = -1;
  patterns[last_list(5) * kWidth] = kPatterns;
  const Buffer of_counts(device, counts), of_blocks(device, blocks), of_patterns(device, patterns);
  NVTEAttnIndices indices{
      device,
      kBatch,
      kHeads,
      {600, 600, nullptr, nullptr},
      {257, 257, nullptr, nullptr},
      kWidth,
      kPatterns,
      {ints(of_counts), ints(of_blocks), ints(of_patterns), nullptr, kLists, 5}};
  EXPECT_EQ(rejected_planes(indices), (Ints{0, 1, 1, 1, 1, 1, 0}));
  indices.blocks.batch_stride = 0;
  EXPECT_EQ(rejected_planes(indices), Ints(kBatch));
}

// Five pages of four rows. Sequences 1 to 3 are malformed.
template <class Element>
void expect_appended(int device, bool paged) {
  constexpr int kBatch = 5, kTokens = 2, kHeads = 3, kPageSize = 4, kWidths[] = {13, 7};
  const Ints lengths = paged ? Ints{3, -1, 7, 3, 0} : Ints{2, -1, 3, INT32_MAX, 0};
  const Ints table = paged ? Ints{4, 1, 0, 0, 0, 0, 2, 5, 3, -1} : Ints{};
  // The cache's row for each new token, or -1.
  const Ints places = paged ? Ints{19, 4, -1, -1, -1, -1, 11, -1, 12, 13}
                            : Ints{2, 3, -1, -1, -1, -1, -1, -1, 16, 17};
  std::vector<Buffer> buffers;
  std::vector<NVTEAttnTensor> tensors;
  std::vector<std::vector<Element>> expected;
  for (const int width : kWidths) {
    const int row = kHeads * width;
    std::vector<Element> fresh(kBatch * kTokens * row), cache(5 * kPageSize * row);
    std::iota(fresh.begin(), fresh.end(), Element(width));
    buffers.emplace_back(device, fresh);
    tensors.push_back({buffers.back().data(), kTokens * row, row, width});
    buffers.emplace_back(device, cache);
    tensors.push_back({buffers.back().data(), kPageSize * row, row, width});
    for (int token = 0; token < kBatch * kTokens; ++token) {
      if (places[token] >= 0) std::copy_n(&fresh[token * row], row, &cache[places[token] * row]);
    }
    expected.push_back(cache);
  }
  const Buffer before(device, lengths), after(device, 4 * kBatch), pages(device, table);
  const NVTECacheAppend append{device,       sizeof(Element), kBatch,     kTokens,    kHeads,
                               kWidths[0],   kWidths[1],      tensors[0], tensors[2], tensors[1],
                               tensors[3],   ints(pages),     5,          kPageSize,  2,
                               ints(before), ints(after)};
  ASSERT_OK(nvte_append_to_cache(&append, nullptr));
  EXPECT_EQ(after.read<int>(), (paged ? Ints{5, -1, -1, 5, 2} : Ints{4, -1, -1, -1, 2}));
  EXPECT_EQ(buffers[1].read<Element>(), expected[0]);
  EXPECT_EQ(buffers[3].read<Element>(), expected[1]);
}

void expect_all(int device) {
  expect_lengths_checked(device);
  expect_lists_checked(device);
  for (const bool paged : {false, true}) {
    expect_appended<uint16_t>(device, paged);
    expect_appended<uint32_t>(device, paged);
  }
}

TEST(AttentionIndices, TheHostRejectsExactlyTheMalformed) { expect_all(kNVTEHost); }

TEST(AttentionIndices, TheGpuRejectsExactlyTheMalformed) {
  if (nvte_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  expect_all(0);
}

TEST(AttentionIndices, RefusalsNameTheArgument) {
  NVTEAttnIndices indices{};
  indices.device = kNVTEHost;
  const NVTEAttnResult odd{{}, 1, 1, 1, 3};
  expect_failure(nvte_attn_check_indices(&indices, &odd, 1, nullptr), "element_size");
  expect_failure(nvte_attn_check_indices(&indices, &odd, 4, nullptr), "count");
  expect_failure(nvte_attn_check_indices(&indices, nullptr, 1, nullptr), "results is NULL");
  indices.list_width = 1;
  expect_failure(nvte_attn_check_indices(&indices, nullptr, 0, nullptr), "blocks.counts");
  const NVTECacheAppend append{};
  expect_failure(nvte_append_to_cache(&append, nullptr), "batch is 0");
}

}  // namespace
