// Quantized attention: its refusals, and its kernels on a GPU beside the 16-bit ones.
#include <transformer_engine/quantized_attn.h>

#include "attention_support.h"

namespace {

constexpr NVTEAttnQuantization kModes[] = {kNVTEAttnFp8, kNVTEAttnNvfp4Qk, kNVTEAttnNvfp4QkPv};

NVTEAttnProblem causal_problem(NVTEAttnQuantization mode) {
  NVTEAttnProblem problem{};
  problem.dtype = kNVTEBFloat16;
  problem.batch = 3, problem.heads = 2, problem.kv_heads = 1;
  problem.rows_q = 330, problem.rows_kv = 300;
  problem.head_dim = problem.head_dim_v = 64;
  problem.scale = 0.1f;
  problem.window_left = kNVTEUnbounded;
  problem.kernels = mode == kNVTEAttnFp8 ? kNVTEAttnFastest : kNVTEAttnSm120;
  return problem;
}

void expect_words(const char* reason, const std::string& words) {
  ASSERT_NE(reason, nullptr) << words;
  EXPECT_NE(std::string(reason).find(words), std::string::npos) << reason;
}

TEST(QuantizedAttention, RefusalsNameTheArgument) {
  for (const NVTEAttnQuantization mode : kModes) {
    NVTEAttnProblem wide = causal_problem(mode), sparse = wide;
    wide.head_dim_v = 136;
    sparse.list_width = 1;
    expect_words(nvte_quantized_attn_why_not(&wide, mode), "head_dim_v (136)");
    expect_words(nvte_quantized_attn_why_not(&sparse, mode), "block lists");
    expect_words(nvte_quantized_attn_why_not(nullptr, mode), "problem");
  }
  NVTEAttnProblem problem = causal_problem(kNVTEAttnNvfp4Qk);
  expect_words(nvte_quantized_attn_why_not(&problem, NVTEAttnQuantization(3)), "quantization is 3");

  alignas(16) float memory[4];
  const NVTEAttnTensor good{memory, 8, 8, 8};
  EXPECT_NE(nvte_nvfp4_attn_quantize(&problem, good, good, {}, nullptr, {}, nullptr), kNVTESuccess);
  expect_words(nvte_last_error(), "v.data");
  problem.packed = 1;
  EXPECT_NE(nvte_nvfp4_attn_quantize(&problem, good, good, good, nullptr, {}, nullptr),
            kNVTESuccess);
  expect_words(nvte_last_error(), "packed");
}

// On buffers of the exact size, which start as NaN. One wrong tile gives an error near 1.
void expect_near_16_bits(const NVTEAttnProblem& problem, NVTEAttnQuantization mode,
                         const std::vector<int>& starts, const std::vector<int>& lengths) {
  const int64_t planes = problem.packed ? 1 : problem.batch;
  std::vector<Buffer> buffers;
  const auto add = [&](int64_t rows, int64_t heads, bool is_input) -> NVTEAttnTensor {
    const int64_t row = heads * problem.head_dim;
    std::vector<te::BF16> drawn;
    for (const float value : gaussian(planes * rows * row, buffers.size())) {
      drawn.push_back(te::narrow<te::BF16>(value));
    }
    buffers.push_back(is_input ? Buffer(0, drawn) : Buffer(0, 2 * drawn.size()));
    return {buffers.back().data(), rows * row, row, problem.head_dim};
  };
  const Buffer lse(0, 4 * planes * problem.rows_q * problem.heads), cu(0, starts), used(0, lengths);
  NVTEAttnTensors tensors{};
  tensors.q = add(problem.rows_q, problem.heads, true);
  tensors.k = add(problem.rows_kv, problem.kv_heads, true);
  tensors.v = add(problem.rows_kv, problem.kv_heads, true);
  tensors.lse = static_cast<float*>(lse.data());
  tensors.cu_seqlens_q = tensors.cu_seqlens_kv = static_cast<int*>(cu.data());
  tensors.lengths_q = tensors.lengths_kv = static_cast<int*>(used.data());

  size_t plain_bytes = 0, bytes = 0;
  ASSERT_OK(nvte_fused_attn_workspace_size(&problem, 0, &plain_bytes));
  ASSERT_OK(nvte_quantized_attn_workspace_size(&problem, mode, &bytes));
  const Buffer plain_workspace(0, plain_bytes), workspace(0, bytes);
  tensors.out = add(problem.rows_q, problem.heads, false);
  ASSERT_OK(
      nvte_fused_attn_fwd(&problem, &tensors, {plain_workspace.data(), plain_bytes}, nullptr));
  const auto plain = buffers.back().read<te::BF16>();
  tensors.out = add(problem.rows_q, problem.heads, false);
  ASSERT_OK(nvte_quantized_attn_fwd(&problem, mode, &tensors, {workspace.data(), bytes}, nullptr));
  const auto got = buffers.back().read<te::BF16>();

  double error = 0, size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    error += std::pow(te::widen(got[i]) - te::widen(plain[i]), 2);
    size += std::pow(te::widen(plain[i]), 2);
  }
  EXPECT_LT(std::sqrt(error / size), mode == kNVTEAttnFp8 ? 0.06 : 0.2);
}

class QuantizedAttentionIn : public testing::TestWithParam<NVTEAttnQuantization> {
 protected:
  void SetUp() override {
    require_family(mode == kNVTEAttnFp8 ? Family::kFp8 : Family::kNvfp4,
                   nvte_quantized_attn_why_not(&problem, mode));
  }

  const NVTEAttnQuantization mode = GetParam();
  NVTEAttnProblem problem = causal_problem(mode);
};

TEST_P(QuantizedAttentionIn, TheGpuStaysNear16BitsWhateverTheLengths) {
  for (const int width : {40, 128}) {
    SCOPED_TRACE(width);
    problem = causal_problem(mode);
    problem.head_dim = problem.head_dim_v = width;
    expect_near_16_bits(problem, mode, {}, {});
    problem.window_left = 70;
    problem.bottom_right = 1;
    expect_near_16_bits(problem, mode, {}, {1 << 30, -5, 77});
    problem.packed = 1;
    expect_near_16_bits(problem, mode, {0, 1, 140, 290}, {});
    expect_near_16_bits(problem, mode, {-9, 200, 30, 1 << 30}, {500, 500, 500});
  }
}

// More tiles than multiprocessors, so that every ring and description is used again.
TEST_P(QuantizedAttentionIn, TheGpusBlocksTakeSeveralTiles) {
  problem.kv_heads = 70;
  problem.heads = 140;
  problem.rows_q = 20, problem.rows_kv = 70;
  problem.window_right = kNVTEUnbounded;
  expect_near_16_bits(problem, mode, {}, {70, 33, 7});
}

INSTANTIATE_TEST_SUITE_P(Each, QuantizedAttentionIn, testing::ValuesIn(kModes));

}  // namespace
