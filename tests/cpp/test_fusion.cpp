// Fused casts, the norm and delayed scales through the C API. The Python tests hold them against
// their references; these give compute-sanitizer buffers of the exact size.
#include <transformer_engine/recipe.h>

#include "tensors.h"

namespace {

const Kind kKinds[] = {
    {kNVTEMXFP8, kNVTEFloat8E4M3, kNVTELayoutGemm},
    {kNVTEMXFP8, kNVTEFloat8E4M3, kNVTELayoutFolded},
    {kNVTENVFP4, kNVTEFloat4E2M1, kNVTELayoutGemm, 1},
    {kNVTEFP8, kNVTEFloat8E4M3, kNVTELayoutGemm},
    {kNVTEFP8Block1D, kNVTEFloat8E4M3, kNVTELayoutGemm, 0, 1},
};
constexpr NVTEActivation kSwiglu{kNVTESwish, 1, 1.f, 0.f, 0.f};

Buffer floats(int device, int64_t count) { return Buffer(device, count * sizeof(float)); }
float* data_of(const Buffer& buffer) { return static_cast<float*>(buffer.data()); }
NVTEVector vector_of(const Buffer& buffer) { return {buffer.data(), kNVTEFloat32}; }

// The column sums of each fused cast, then the gradients of gamma and beta.
std::vector<std::vector<float>> run_all(int device, const Kind& kind, NVTEDType dtype, int rows,
                                        int half) {
  const int cols = 2 * half;
  const Wide x = gaussian_matrix(device, dtype, rows, cols, 1), dx(device, dtype, rows, cols);
  const Wide dy = gaussian_matrix(device, dtype, rows, cols, 2);
  const Wide gradient = gaussian_matrix(device, dtype, rows, half, 3);
  const Buffer mean = floats(device, rows), rstd = floats(device, rows);
  const Buffer gamma(device, gaussian(cols, 4)), beta(device, gaussian(cols, 5));
  const NVTENorm norm{data_of(mean), data_of(rstd), vector_of(gamma), vector_of(beta), 1};
  EXPECT_OK(nvte_norm_statistics(&x.tensor, 1e-5f, &norm, nullptr));

  std::vector<std::vector<float>> results;
  for (NVTEFusion fusion : {NVTEFusion{&norm, nullptr, nullptr, {}, nullptr},
                            NVTEFusion{nullptr, &kSwiglu, nullptr, {}, nullptr},
                            NVTEFusion{nullptr, &kSwiglu, &gradient.tensor, {}, nullptr}}) {
    const int width = fusion.activation && !fusion.gradient ? half : cols;
    const Narrow narrow(device, kind, rows, width);
    const Buffer sums = floats(device, width), scratch = floats(device, (rows + 127) / 128 * width);
    fusion.column_sums = vector_of(sums);
    fusion.scratch = data_of(scratch);
    EXPECT_OK(nvte_quantize_fused(&x.tensor, &narrow.tensor, &narrow.config, &fusion, nullptr));
    results.push_back(sums.read<float>());
  }

  const Buffer dgamma = floats(device, cols), dbeta = floats(device, cols);
  const Buffer scratch = floats(device, nvte_norm_bwd_scratch_floats(rows, cols));
  EXPECT_OK(nvte_norm_bwd(&dy.tensor, &x.tensor, &norm, &dx.tensor, vector_of(dgamma),
                          vector_of(dbeta), data_of(scratch), nullptr));
  results.push_back(dgamma.read<float>());
  results.push_back(dbeta.read<float>());
  return results;
}

TEST(Fusion, SumsAreThoseOfTheFormulas) {
  constexpr int kRows = 150, kHalf = 21;
  const std::vector<float> x = gaussian(kRows * 2 * kHalf, 1), dy = gaussian(kRows * 2 * kHalf, 2);
  std::vector<double> activations(kHalf), dbeta(2 * kHalf);
  for (int i = 0; i < kRows * 2 * kHalf; ++i) {
    const int col = i % (2 * kHalf);
    if (col < kHalf) activations[col] += x[i] / (1 + std::exp(-double{x[i]})) * x[i + kHalf];
    dbeta[col] += dy[i];
  }
  const auto results = run_all(kNVTEHost, kKinds[0], kNVTEFloat32, kRows, kHalf);
  EXPECT_LT(relative_error(results[1], activations), 1e-6);
  EXPECT_LT(relative_error(results[4], dbeta), 1e-6);
}

TEST(Fusion, ABadRequestIsNamed) {
  const Wide x = gaussian_matrix(kNVTEHost, kNVTEFloat32, 4, 6, 1);
  const Narrow narrow(kNVTEHost, kKinds[0], 4, 6), per_tensor(kNVTEHost, kKinds[3], 4, 6);
  const auto message = [&](const Narrow& output, const NVTEFusion& fusion) {
    EXPECT_EQ(nvte_quantize_fused(&x.tensor, &output.tensor, nullptr, &fusion, nullptr),
              kNVTEInvalidArgument);
    return std::string(nvte_last_error());
  };
  const NVTENorm no_norm{};
  EXPECT_EQ(message(narrow, {&no_norm, nullptr, nullptr, {}, nullptr}), "norm.rstd is NULL");
  EXPECT_EQ(message(narrow, {nullptr, &kSwiglu, nullptr, {}, nullptr}),
            "output is [4, 6]; expected [4, 3]");
  EXPECT_EQ(message(narrow, {nullptr, &kSwiglu, &x.tensor, {}, nullptr}),
            "gradient is [4, 6]; expected [4, 3]");
  EXPECT_NE(message(per_tensor, {}).find("config.scale or config.amax"), std::string::npos);
}

TEST(Fusion, TheGpuAgreesWithTheHost) {
  if (nvte_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  for (const Kind& kind : kKinds) {
    for (const NVTEDType dtype : {kNVTEFloat32, kNVTEBFloat16}) {
      // The last has more tiles than a cooperative launch takes.
      for (const auto& [rows, half] : {std::pair{1, 13}, {131, 77}, {160, 200}, {3, 17032}}) {
        const auto got = run_all(0, kind, dtype, rows, half);
        const auto expected = run_all(kNVTEHost, kind, dtype, rows, half);
        for (size_t i = 0; i < got.size(); ++i) {
          // A last bit of FP32 decides the rounding of a few BF16 values.
          ASSERT_LT(relative_error(got[i], expected[i]), dtype == kNVTEFloat32 ? 1e-5 : 1e-3)
              << "kind " << &kind - kKinds << ", result " << i << ", " << rows << " x " << half;
        }
      }
    }
  }
}

// The scales and histories of more layers than one launch takes, after one update.
std::vector<std::vector<float>> update_scales(int device, int steps) {
  std::vector<Buffer> buffers;
  std::vector<NVTEAmaxHistory> histories;
  for (int layer = 0; layer < 100; ++layer) {
    const int tensors = 1 + layer % 5;
    const auto magnitudes = [&](int count) {
      std::vector<float> values = gaussian(count, buffers.size());
      for (float& value : values) value = std::max(value, 0.f);
      return data_of(buffers.emplace_back(device, values));
    };
    histories.push_back(
        {magnitudes(tensors), magnitudes(tensors), magnitudes(tensors * steps), tensors});
  }
  const NVTEScaleUpdate update{steps, 0, 448.f};
  EXPECT_OK(
      nvte_update_delayed_scales(histories.data(), histories.size(), &update, device, nullptr));
  std::vector<std::vector<float>> results;
  for (const Buffer& buffer : buffers) results.push_back(buffer.read<float>());
  return results;
}

TEST(DelayedScales, TheGpuWritesTheHostsBits) {
  if (nvte_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  for (const int steps : {1, 2, 33, 257, 1024}) {
    EXPECT_TRUE(update_scales(0, steps) == update_scales(kNVTEHost, steps)) << steps;
  }
}

}  // namespace
