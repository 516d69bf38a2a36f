// nvte_cublas_gemm_v2 on emulated cards and on a real one, against a product in double.
#include <transformer_engine/testing.h>

#include "cublaslt_mock/api.h"
#include "tensors.h"

namespace {

constexpr int kRealGpu = 0;

struct Case {
  Kind kind;
  int transa, transb;
  int m, k, n;
  NVTEMatmulPrecision precision;
  bool adds = true;      // a bias, and a C that is not D
  int outlier_step = 0;  // every so many lines of each factor have a massive value
};

std::vector<float> with_outliers(std::vector<float> values, bool columnwise, int lines, int k,
                                 int step) {
  for (int line = 0; step > 0 && line < lines; line += step) {
    const int place = (line * 37 + lines) % k;
    values[columnwise ? place * lines + line : line * k + place] = 1e4f;
  }
  return values;
}

// A factor with `lines` lines of length k, and the values that the product should see.
struct Factor {
  Factor(int device, const Kind& kind, bool columnwise, int lines, int k, int outlier_step)
      : source(with_outliers(gaussian(lines * k, lines), columnwise, lines, k, outlier_step)),
        wide(device, source, columnwise ? k : lines, columnwise ? lines : k),
        values(source),
        line_step(columnwise ? 1 : k),
        k_step(columnwise ? lines : 1) {
    if (kind.scaling == kNVTEHighPrecision) return;
    narrow = std::make_unique<Narrow>(device, kind, wide.tensor.rows, wide.tensor.cols);
    (columnwise ? narrow->tensor.rowwise : narrow->tensor.columnwise) = {};
    EXPECT_OK(nvte_quantize_v2(&wide.tensor, &narrow->tensor, &narrow->config, nullptr));
    EXPECT_OK(nvte_dequantize(&narrow->tensor, &wide.tensor, nullptr));
    values = wide.buffer.read<float>();
  }

  const NVTETensor* tensor() const { return narrow ? &narrow->tensor : &wide.tensor; }
  double at(int line, int i) const { return values[line * line_step + i * k_step]; }

  std::vector<float> source;
  Wide wide;
  std::unique_ptr<Narrow> narrow;
  std::vector<float> values;
  int line_step, k_step;
};

class Gemm : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (GetParam() == kRealGpu) {
      if (nvte_device_count() == 0) GTEST_SKIP() << "needs a GPU";
      device_ = 0;
      return;
    }
    lt_mock::mock_reset(GetParam(), 130100);
    ASSERT_OK(nvte_testing_emulate_gpu(MOCK_PATH, GetParam()));
  }

  void TearDown() override { nvte_testing_emulate_gpu(nullptr, 0); }

  double tolerance(const Case& c) const {
    if (c.kind.scaling == kNVTEHighPrecision) return 1e-6;
    NVTEDeviceFacts facts;
    NVTEGemmPath path;
    EXPECT_OK(nvte_get_device_facts(device_, &facts));
    EXPECT_OK(nvte_choose_gemm_path(&facts, c.kind.scaling, c.precision, &path, nullptr));
    if (path == kNVTEPathRounded) return 0.04;  // both operands are rounded again, to E4M3
    return device_ == 0 && path != kNVTEPathDecoded ? 1e-3 : 1e-5;  // FP8 sums keep about 14 bits
  }

  // With alpha and beta on the device.
  void check(const Case& c) const {
    Kind by_line = c.kind;  // tensor cores cannot multiply tiles by tiles
    if (by_line.scaling == kNVTEFP8Block2D) by_line.scaling = kNVTEFP8Block1D;
    const Factor a(device_, c.kind, !c.transa, c.n, c.k, c.outlier_step),
        b(device_, by_line, c.transb, c.m, c.k, c.outlier_step);
    const std::vector<float> bias = gaussian(c.n, 7), addend = gaussian(c.m * c.n, 8);
    std::vector<double> expected(c.m * c.n);
    for (int i = 0; i < c.m * c.n; ++i) {
      for (int k = 0; k < c.k; ++k) expected[i] += 0.5 * b.at(i / c.n, k) * a.at(i % c.n, k);
      if (c.adds) expected[i] += 3.0 * addend[i] + bias[i % c.n];
    }

    const Buffer scalars(device_, std::vector<float>{0.5f, 3.f}), device_bias(device_, bias);
    const auto* alpha = static_cast<const float*>(scalars.data());
    const Wide C(device_, addend, c.m, c.n), D(device_, kNVTEFloat32, c.m, c.n);
    const NVTEMatmulConfig config{c.precision, c.adds ? device_bias.data() : nullptr, 1, 0};
    const NVTETensor* added = c.adds ? &C.tensor : nullptr;
    size_t bytes = 0;
    ASSERT_OK(nvte_cublas_gemm_workspace_size(c.transa, c.transb, a.tensor(), b.tensor(), added,
                                              &D.tensor, &config, &bytes));
    const Buffer workspace(device_, bytes);
    ASSERT_OK(nvte_cublas_gemm_v2(c.transa, c.transb, alpha, a.tensor(), b.tensor(),
                                  c.adds ? alpha + 1 : nullptr, added, &D.tensor,
                                  {workspace.data(), bytes}, &config, nullptr));
    EXPECT_LT(relative_error(D.buffer.read<float>(), expected), tolerance(c));
  }

  void check_every_layout(const Kind& kind, NVTEMatmulPrecision precision) const {
    for (const int layout : {0, 1, 2, 3}) {
      SCOPED_TRACE(testing::Message() << "layout " << layout << ", precision " << precision);
      check({kind, layout / 2, layout % 2, 96, 160, 64, precision});
      check({kind, layout / 2, layout % 2, 131, 45, 37, precision});
    }
  }

  void check_every_path(NVTEScalingMode scaling, NVTEDType dtype, int power_of_two = 0) const {
    for (const auto precision : {kNVTEPrecisionExact, kNVTEPrecisionDefault, kNVTEPrecisionFast}) {
      check_every_layout({scaling, dtype, kNVTELayoutPlain, 0, power_of_two}, precision);
      check_every_layout({scaling, dtype, kNVTELayoutGemm, 0, power_of_two}, precision);
    }
  }

  int device_ = kNVTEHost;
};

TEST_P(Gemm, HighPrecision) {
  check_every_layout({kNVTEHighPrecision, kNVTEFloat32, kNVTELayoutPlain}, kNVTEPrecisionDefault);
}
TEST_P(Gemm, MXFP8) { check_every_path(kNVTEMXFP8, kNVTEFloat8E4M3); }
TEST_P(Gemm, MXFP8WithOutliers) {
  for (const auto layout : {kNVTELayoutFolded, kNVTELayoutPlain}) {
    const Kind kind{kNVTEMXFP8, kNVTEFloat8E4M3, layout};
    check({kind, 1, 0, 131, 300, 37, kNVTEPrecisionDefault, true, 1});
    check({kind, 0, 1, 45, 4300, 70, kNVTEPrecisionDefault, false, 9});
  }
}
TEST_P(Gemm, NVFP4) { check_every_path(kNVTENVFP4, kNVTEFloat4E2M1); }
TEST_P(Gemm, FP8) { check_every_path(kNVTEFP8, kNVTEFloat8E4M3); }
TEST_P(Gemm, BlockFP8) {
  check_every_path(kNVTEFP8Block1D, kNVTEFloat8E4M3, 0);
  check_every_path(kNVTEFP8Block2D, kNVTEFloat8E4M3, 1);
}

TEST_P(Gemm, BlockFP8WhereOnlyTheRowsAreRagged) {
  const Kind kind{kNVTEFP8Block2D, kNVTEFloat8E4M3, kNVTELayoutGemm, 0, 1};
  check({kind, 1, 0, 131, 136, 64, kNVTEPrecisionDefault, false});
}

TEST_P(Gemm, BlackwellIsNativeUnlessRolledBack) {
  if (GetParam() == kRealGpu) GTEST_SKIP() << "the answer depends on the card";
  int supported = -1;
  ASSERT_OK(nvte_is_nvfp4_supported(device_, &supported));
  check({{kNVTENVFP4, kNVTEFloat4E2M1, kNVTELayoutGemm}, 1, 0, 8, 32, 32, kNVTEPrecisionDefault});
  EXPECT_EQ(supported, GetParam() >= 100 && !ROLLED_BACK);
  constexpr int kE2M1 = 33;
  EXPECT_EQ(lt_mock::mock_matmul_calls(kE2M1, -1), supported);
}

INSTANTIATE_TEST_SUITE_P(Cards, Gemm, testing::Values(kRealGpu, 90, 120), [](const auto& card) {
  return card.param == kRealGpu ? std::string("Gpu") : "EmulatedSM" + std::to_string(card.param);
});

}  // namespace
