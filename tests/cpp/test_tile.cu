// The tile layer, through the GEMM of tile_gemm.cuh and against FP64.
#include <transformer_engine/device.h>

#include "tensors.h"
#include "tile_gemm.cuh"

namespace {

using namespace tile_gemm;
using te::BF16;
using te::E4M3;
using te::E5M2;
using te::F16;

// A matrix whose rows are padded with NaN, which TMA must neither read nor overwrite.
template <class T>
struct Padded {
  Padded(int rows, int cols)
      : rows(rows),
        cols(cols),
        stride(te::round_up(cols, 16) + 16),
        elements(size_t(rows) * stride) {
    std::memset(elements.data(), 0xFF, elements.size() * sizeof(T));
  }

  double at(int row, int col) const { return te::widen(elements[row * stride + col]); }

  GlobalTensor in(const Buffer& buffer) const { return {buffer.data(), cols, {rows, stride}}; }

  int rows, cols, stride;
  std::vector<T> elements;
};

template <class T>
Padded<T> random_matrix(int rows, int cols, unsigned seed) {
  Padded<T> matrix(rows, cols);
  const std::vector<float> values = gaussian(rows * cols, seed);
  for (int i = 0; i < rows * cols; ++i) {
    T& element = matrix.elements[i / cols * matrix.stride + i % cols];
    if constexpr (sizeof(T) == 1) {
      element = {te::encode_fp8<T>(values[i])};
    } else {
      element = te::narrow<T>(values[i]);
    }
  }
  return matrix;
}

template <class Gemm>
Padded<typename Gemm::D> run_on_gpu(const Padded<typename Gemm::A>& a,
                                    const Padded<typename Gemm::B>& b, int n) {
  Padded<typename Gemm::D> d(a.rows, n);
  const Buffer a_memory(0, a.elements), b_memory(0, b.elements), d_memory(0, d.elements);
  const Arguments arguments{
      make_tensor_map(90, a.in(a_memory), Gemm::TileA::box()),
      make_tensor_map(90, b.in(b_memory), Gemm::TileB::box(Gemm::kClusterSize)),
      make_store_map(90, d.in(d_memory), Gemm::TileD::box()), n, a.cols};
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {Gemm::kClusterSize, 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = unsigned(te::round_up(te::ceil_div(a.rows, kTileM), Gemm::kClusterSize));
  config.blockDim = kThreads;
  config.dynamicSmemBytes = sizeof(typename Gemm::Shared);
  config.attrs = &cluster;
  config.numAttrs = 1;
  cudaFuncSetAttribute(gemm_kernel<Gemm>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       int(config.dynamicSmemBytes));
  EXPECT_EQ(cudaLaunchKernelEx(&config, gemm_kernel<Gemm>, arguments), cudaSuccess);
  d.elements = d_memory.read<typename Gemm::D>();
  return d;
}

// Tensor cores truncate their sums, to about 14 bits with FP8 operands and 23 otherwise. The bounds
// allow 32 such steps, relative to the sum of the terms' magnitudes. D is then rounded once.
template <class Gemm>
double tolerance(double expected, double magnitudes) {
  using D = typename Gemm::D;
  const double accumulation = sizeof(typename Gemm::A) == 1 ? 0x1p-9 : 0x1p-18;
  const double rounding = std::is_same_v<D, BF16> ? 0x1p-8 : std::is_same_v<D, F16> ? 0x1p-11 : 0;
  const double subnormal_rounding = std::is_same_v<D, F16> ? 0x1p-25 : 0;
  return accumulation * magnitudes + rounding * std::abs(expected) + subnormal_rounding;
}

template <class Gemm>
void check(int m, int n, int k) {
  SCOPED_TRACE(testing::Message() << "M = " << m << ", N = " << n << ", K = " << k);
  constexpr bool kBIsKByN = Gemm::kVariant == kMnMajorB;
  const auto a = random_matrix<typename Gemm::A>(m, k, 1);
  const auto b = random_matrix<typename Gemm::B>(kBIsKByN ? k : n, kBIsKByN ? n : k, 2);
  const auto d = run_on_gpu<Gemm>(a, b, n);

  std::vector<double> a_row(k), b_rows(n * k);
  for (int i = 0; i < n * k; ++i) b_rows[i] = kBIsKByN ? b.at(i % k, i / k) : b.at(i / k, i % k);
  for (int row = 0; row < m; ++row) {
    for (int i = 0; i < k; ++i) a_row[i] = a.at(row, i);
    for (int col = 0; col < n; ++col) {
      double expected = 0, magnitudes = 0;
      for (int i = 0; i < k; ++i) {
        const double term = a_row[i] * b_rows[col * k + i];
        expected += term;
        magnitudes += std::abs(term);
      }
      ASSERT_NEAR(d.at(row, col), expected, tolerance<Gemm>(expected, magnitudes))
          << "row " << row << ", column " << col;
    }
    for (int col = n; col < d.stride; ++col) {
      ASSERT_TRUE(std::isnan(d.at(row, col))) << "padding at row " << row << ", column " << col;
    }
  }
  for (int run = 2; run <= 3; ++run) {
    const auto again = run_on_gpu<Gemm>(a, b, n);
    const size_t bytes = d.elements.size() * sizeof(d.elements[0]);
    ASSERT_EQ(std::memcmp(again.elements.data(), d.elements.data(), bytes), 0) << "run " << run;
  }
}

template <class Gemm>
class TileGemm : public testing::Test {
 protected:
  void SetUp() override {
    if (nvte_device_count() == 0) GTEST_SKIP() << "needs a GPU";
    NVTEDeviceFacts facts;
    ASSERT_OK(nvte_get_device_facts(0, &facts));
    if (facts.compute_capability != 90) GTEST_SKIP() << "wgmma needs SM90";
  }
};

// A, B, D, the K of a stage and the cluster's size. A stage's rows are 64 bytes (the narrow
// swizzle), 128 bytes or two panels.
using Gemms = testing::Types<Gemm<BF16, BF16, BF16, 64, 1>,                //
                             Gemm<BF16, BF16, float, 32, 2>,               //
                             Gemm<F16, F16, float, 64, 1, kRegisterA>,     //
                             Gemm<F16, F16, F16, 64, 2, kMnMajorB>,        //
                             Gemm<E4M3, E4M3, float, 128, 1>,              //
                             Gemm<E4M3, E4M3, BF16, 256, 2>,               //
                             Gemm<E4M3, E5M2, float, 64, 2>,               //
                             Gemm<E5M2, E4M3, F16, 128, 1>,                //
                             Gemm<E5M2, E4M3, float, 128, 2, kRegisterA>,  //
                             Gemm<E5M2, E5M2, float, 128, 2>>;
TYPED_TEST_SUITE(TileGemm, Gemms);

TYPED_TEST(TileGemm, TheGpuMatchesFp64AtRaggedSizesWithTheSameBitsEachTime) {
  // Less than one tile, so that a cluster's second block has no rows and loads only zeros.
  check<TypeParam>(1, 8, 1);
  check<TypeParam>(256, 128, 256);
  // Several blocks, several tiles for each block, and several times around the pipeline.
  std::mt19937 draw(0);
  for (int i = 0; i < 2; ++i) {
    const int m = 257 + draw() % 256, n = 8 * (33 + draw() % 15), k = 513 + draw() % 256;
    check<TypeParam>(m, n, k);
  }
}

TEST(TileStore, RefusesRowsThatEndWithinSixteenBytes) {
  const GlobalTensor tensor{nullptr, 131, {3, 160}};
  EXPECT_THROW(make_store_map(90, tensor, SharedTile<BF16, 64, 64>::box()), te::Error);
}

}  // namespace
