// The casts through the C API.
#include "tensors.h"

namespace {

const Kind kKinds[] = {
    {kNVTEMXFP8, kNVTEFloat8E4M3, kNVTELayoutPlain},
    {kNVTEMXFP8, kNVTEFloat8E5M2, kNVTELayoutGemm},
    {kNVTEMXFP8, kNVTEFloat8E4M3, kNVTELayoutFolded},
    {kNVTENVFP4, kNVTEFloat4E2M1, kNVTELayoutPlain},
    {kNVTENVFP4, kNVTEFloat4E2M1, kNVTELayoutPlain, 1},
    {kNVTENVFP4, kNVTEFloat4E2M1, kNVTELayoutGemm, 1},
    {kNVTEFP8, kNVTEFloat8E4M3, kNVTELayoutPlain},
    {kNVTEFP8Block1D, kNVTEFloat8E5M2, kNVTELayoutGemm, 0, 1},
    {kNVTEFP8Block2D, kNVTEFloat8E4M3, kNVTELayoutPlain},
};

TEST(Cast, EitherCopyGivesTheValuesBack) {
  constexpr int kRows = 203, kCols = 301;
  const std::vector<float> values = gaussian(kRows * kCols, 1);
  const Wide input(kNVTEHost, values, kRows, kCols);
  for (const Kind& kind : kKinds) {
    Narrow narrow(kNVTEHost, kind, kRows, kCols);
    ASSERT_OK(nvte_quantize_v2(&input.tensor, &narrow.tensor, &narrow.config, nullptr));
    const double expected = kind.dtype == kNVTEFloat8E4M3   ? 0.0267
                            : kind.dtype == kNVTEFloat8E5M2 ? 0.0529
                                                            : 0.0951;
    for (int copy = 0; copy < 2; ++copy) {
      const Wide output(kNVTEHost, kNVTEFloat32, kRows, kCols);
      ASSERT_OK(nvte_dequantize(&narrow.tensor, &output.tensor, nullptr));
      EXPECT_NEAR(relative_error(output.buffer.read<float>(), values), expected, 0.03 * expected);
      narrow.tensor.rowwise = {};
    }
  }
}

// The bytes that every function of cast.h writes.
std::vector<std::vector<uint8_t>> run_casts(int device, const Kind& kind, NVTEDType dtype, int rows,
                                            int cols, bool options) {
  const Wide input = gaussian_matrix(device, dtype, rows, cols, 2);
  const Narrow narrow(device, kind, rows, cols);
  const Buffer seed(device, std::vector<uint64_t>{42});
  const bool byte_scales = kind.scaling == kNVTEMXFP8 || kind.scaling == kNVTENVFP4;
  NVTEQuantizationConfig config = narrow.config;
  config.square_blocks = options && byte_scales;
  if (options && kind.scaling == kNVTENVFP4) config.rng_seed = static_cast<uint64_t*>(seed.data());

  const Narrow swizzled(device, {kind.scaling, kind.dtype, kNVTELayoutGemm}, rows, cols);
  const Wide restored(device, dtype, rows, cols),
      decoded(device, dtype, cols, te::round_up(rows, 32));
  const Wide transformed(device, kNVTEBFloat16, cols, te::round_up(rows, 16));
  EXPECT_OK(nvte_quantize_v2(&input.tensor, &narrow.tensor, &config, nullptr));
  EXPECT_OK(nvte_dequantize(&narrow.tensor, &restored.tensor, nullptr));
  EXPECT_OK(nvte_decode(&narrow.tensor, 1, &decoded.tensor, nullptr));
  EXPECT_OK(nvte_hadamard_transform(&input.tensor, &transformed.tensor, nullptr));
  if (kind.layout == kNVTELayoutPlain && byte_scales) {
    EXPECT_OK(nvte_swizzle_scaling_factors(&narrow.tensor, &swizzled.tensor, nullptr));
  }

  std::vector<std::vector<uint8_t>> bytes;
  for (const Wide* wide : {&restored, &decoded, &transformed}) bytes.push_back(wide->buffer.read());
  for (const Buffer& buffer : narrow.buffers) bytes.push_back(buffer.read());
  for (const Buffer& buffer : swizzled.buffers) bytes.push_back(buffer.read());
  return bytes;
}

TEST(Cast, TheGpuWritesTheHostsBytes) {
  if (nvte_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  for (const Kind& kind : kKinds) {
    for (const NVTEDType dtype : {kNVTEFloat32, kNVTEFloat16, kNVTEBFloat16}) {
      // The last has more tiles than a cooperative launch takes.
      for (const auto& [rows, cols] :
           {std::pair{1, 13}, {131, 77}, {48, 136}, {160, 256}, {3, 25001}}) {
        for (const bool options : {false, true}) {
          ASSERT_TRUE(run_casts(0, kind, dtype, rows, cols, options) ==
                      run_casts(kNVTEHost, kind, dtype, rows, cols, options))
              << "kind " << &kind - kKinds << ", dtype " << dtype << ", " << rows << " x " << cols;
        }
      }
    }
  }
}

}  // namespace
