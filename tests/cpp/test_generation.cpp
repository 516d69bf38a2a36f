// The kernels of generation on buffers of the exact size, and their refusals.
#include <transformer_engine/cast.h>
#include <transformer_engine/decode_attn.h>
#include <transformer_engine/weight_only.h>

#include <numeric>

#include "attention_support.h"

namespace {

std::vector<float> widened(const Buffer& buffer) {
  std::vector<float> values;
  for (const te::BF16 value : buffer.read<te::BF16>()) values.push_back(te::widen(value));
  return values;
}

constexpr Kind kNvfp4{kNVTENVFP4, kNVTEFloat4E2M1, kNVTELayoutPlain};

TEST(WeightOnly, RefusalsNameTheArgument) {
  const auto call = [](const Kind& kind, NVTEDType dtype, int rows, int cols) {
    const Wide x(kNVTEHost, dtype, rows, cols), y(kNVTEHost, dtype, rows, 8);
    const Narrow w(kNVTEHost, kind, 8, 32);
    return nvte_weight_only_gemm(&x.tensor, &w.tensor, nullptr, &y.tensor, {}, nullptr);
  };
  expect_failure(call(kNvfp4, kNVTEBFloat16, 1, 31), "x is [1, 31]");
  expect_failure(call(kNvfp4, kNVTEBFloat16, 65, 32), "65 rows");
  expect_failure(call(kNvfp4, kNVTEFloat32, 1, 32), "x is FP32");
  expect_failure(call({kNVTEMXFP8, kNVTEFloat8E5M2, kNVTELayoutPlain}, kNVTEFloat16, 1, 32),
                 "E5M2");
  expect_failure(call(kNvfp4, kNVTEBFloat16, 1, 32), "host");
}

void expect_product(const Kind& kind, int m, int n, int k) {
  SCOPED_TRACE(testing::Message() << m << " x " << n << " x " << k);
  const Wide x = gaussian_matrix(0, kNVTEBFloat16, m, k, 1), y(0, kNVTEBFloat16, m, n);
  const Wide source = gaussian_matrix(0, kNVTEBFloat16, n, k, 2), values(0, kNVTEFloat32, n, k);
  const Buffer bias = narrowed<te::BF16>(0, gaussian(n, 3));
  const Narrow w(0, kind, n, k);
  ASSERT_OK(nvte_quantize_v2(&source.tensor, &w.tensor, &w.config, nullptr));
  ASSERT_OK(nvte_dequantize(&w.tensor, &values.tensor, nullptr));
  size_t bytes = 0;
  ASSERT_OK(nvte_weight_only_workspace_size(m, &w.tensor, &bytes));
  const Buffer workspace(0, bytes);
  ASSERT_OK(nvte_weight_only_gemm(&x.tensor, &w.tensor, bias.data(), &y.tensor,
                                  {workspace.data(), bytes}, nullptr));

  const auto left = widened(x.buffer), right = values.buffer.read<float>(), added = widened(bias);
  std::vector<double> expected;
  for (int i = 0; i < m * n; ++i) {
    const auto row = left.begin() + i / n * k;
    expected.push_back(std::inner_product(row, row + k, &right[i % n * k], double{added[i % n]}));
  }
  EXPECT_LT(relative_error(widened(y.buffer), expected), 0x1p-8);  // BF16's largest rounding
}

TEST(WeightOnly, TheGpusProductIsTheDequantizedOne) {
  if (nvte_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  for (const NVTELayout layout : {kNVTELayoutPlain, kNVTELayoutGemm}) {
    for (const Kind& kind :
         {Kind{kNVTENVFP4, kNVTEFloat4E2M1, layout}, Kind{kNVTEMXFP8, kNVTEFloat8E4M3, layout}}) {
      expect_product(kind, 1, 130, 2080);
      expect_product(kind, 15, 37, 333);
      expect_product(kind, 17, 257, 96);
      expect_product(kind, 64, 20, 1040);
    }
  }
}

constexpr NVTEAttnProblem kStep{0,    kNVTEBFloat16,  3, 6, 2, 1, 700, 64, 64,
                                0.1f, kNVTEUnbounded, 0, 1, 0, 0, 0,   0,  0};

TEST(Decoding, RefusalsNameTheArgument) {
  NVTEAttnProblem wide = kStep;
  wide.head_dim_v = 264;
  size_t bytes = 0;
  expect_failure(nvte_decode_attn_workspace_size(&wide, &bytes), "head size 264");

  alignas(16) int32_t memory[4] = {};
  const NVTEAttnTensors tensors{};
  NVTEDecodeCache cache{0, 0, memory, 5, 0, 43, nullptr, {}};
  expect_failure(nvte_decode_attn(&kStep, &tensors, &cache, {}, nullptr), "cache.page_size");
  cache.page_size = 16;
  expect_failure(nvte_decode_attn(&kStep, &tensors, &cache, {}, nullptr), "cache.table_width");
  expect_failure(nvte_decode_attn(&kStep, &tensors, nullptr, {}, nullptr), "cache is NULL");
}

// Every value is 1, so a row gives 1 if it sees a key and 0 if it does not. `means` has that for
// each sequence, or NaN. The mask hides every seventh key from the third on, whose value is NaN.
void expect_means(const NVTEAttnProblem& problem, const std::vector<float>& means,
                  const std::vector<int>& lengths, const std::vector<int>& table = {},
                  bool masked = false) {
  const int64_t page_size = table.empty() ? problem.rows_kv : 100, planes = table.empty() ? 3 : 5;
  const int64_t row = problem.heads * problem.head_dim, plane = problem.rows_q * row;
  const int64_t key_row = problem.kv_heads * problem.head_dim, page = page_size * key_row;
  const Buffer q = narrowed<te::BF16>(0, gaussian(3 * plane, 0)), out(0, 2 * 3 * plane);
  const Buffer k = narrowed<te::BF16>(0, gaussian(planes * page, 1));
  std::vector<float> values(planes * page, 1);
  std::vector<uint8_t> hidden(masked * problem.rows_q * problem.rows_kv);
  for (size_t i = 0; i < hidden.size(); ++i) hidden[i] = i % problem.rows_kv % 7 == 2;
  for (size_t i = 0; masked && i < values.size(); ++i) {
    if (hidden[i / key_row % page_size]) values[i] = NAN;
  }
  const Buffer v = narrowed<te::BF16>(0, values), mask(0, hidden);
  const Buffer lse(0, 4 * 3 * problem.heads * problem.rows_q), used(0, lengths), pages(0, table);

  NVTEAttnTensors tensors{};
  tensors.q = {q.data(), plane, row, problem.head_dim};
  tensors.k = {k.data(), page, key_row, problem.head_dim};
  tensors.v = {v.data(), page, key_row, problem.head_dim};
  tensors.out = {out.data(), plane, row, problem.head_dim};
  tensors.lse = static_cast<float*>(lse.data());
  tensors.lengths_kv = static_cast<int*>(used.data());
  const NVTEDecodeCache cache{
      0,         0, static_cast<int*>(pages.data()),    planes,
      page_size, 7, static_cast<uint8_t*>(mask.data()), {0, 0, problem.rows_kv, 1}};
  size_t bytes = 0;
  ASSERT_OK(nvte_decode_attn_workspace_size(&problem, &bytes));
  const Buffer workspace(0, bytes);
  ASSERT_OK(nvte_decode_attn(&problem, &tensors, &cache, {workspace.data(), bytes}, nullptr));

  const std::vector<float> got = widened(out);
  for (size_t i = 0; i < got.size(); ++i) {
    const float mean = means[i / plane];
    ASSERT_TRUE(std::isnan(mean) ? std::isnan(got[i]) : std::abs(got[i] - mean) <= 0x1p-7) << i;
  }
}

class DecodingKernels : public testing::Test {
 protected:
  void SetUp() override { require_family(Family::kDecode, nvte_decode_attn_why_not(&kStep)); }
};

TEST_F(DecodingKernels, TheGpuGivesNanForExactlyTheMalformedLengthsAndPages) {
  // The first sequence lacks its last page, and the second all but its first.
  const std::vector<int> table{0, 1, 2, 3, 4, 0, 5, 1, -1, INT32_MIN, INT32_MAX,
                               9, 9, 9, 4, 3, 2, 1, 0, 4,  3};
  for (const int width : {40, 128, 256}) {
    for (const int queries : {1, 13}) {
      SCOPED_TRACE(testing::Message() << width << ", " << queries);
      NVTEAttnProblem problem = kStep;
      problem.head_dim = problem.head_dim_v = width;
      problem.rows_q = queries;
      expect_means(problem, {1, 0, 1}, {77, 0, 700}, {}, true);
      expect_means(problem, {1, NAN, NAN}, {77, -5, 1 << 30});
      expect_means(problem, {1, 1, 1}, {600, 100, 699}, table);
      // Even the first query sees a key on a missing page.
      expect_means(problem, {NAN, NAN, NAN}, {600 + queries, 100 + queries, 701}, table);
      problem.window_left = 20;
      expect_means(problem, {NAN, 1, 1}, {700, 13, 301}, table);
      expect_means(problem, {NAN, NAN, 0}, {-1, 701, 0});
    }
  }
}

}  // namespace
