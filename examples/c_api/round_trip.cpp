// Casts a matrix to MXFP8 and to NVFP4 and back through the C API, and prints what each format
// costs in memory and in accuracy. On a GPU the calls are the same, with device memory, the
// device's index and a stream.
#include <transformer_engine/cast.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

namespace {

constexpr int64_t kRows = 256, kCols = 512;

struct Format {
  const char* name;
  NVTEScalingMode scaling;
  NVTEDType dtype;
  double least_error, most_error;  // what to expect of Gaussian values
};

void check(NVTEStatus status) {
  if (status == kNVTESuccess) return;
  std::fprintf(stderr, "error: %s\n", nvte_last_error());
  std::exit(EXIT_FAILURE);
}

NVTETensor describe(NVTEScalingMode scaling, NVTEDType dtype) {
  NVTETensor tensor{};
  tensor.device = kNVTEHost;
  tensor.scaling = scaling;
  tensor.dtype = dtype;
  tensor.rows = kRows;
  tensor.cols = kCols;
  return tensor;
}

NVTETensor view(std::vector<float>& values) {
  NVTETensor tensor = describe(kNVTEHighPrecision, kNVTEFloat32);
  tensor.row_stride = kCols;
  tensor.col_stride = 1;
  tensor.rowwise.data = values.data();
  return tensor;
}

double relative_error(const std::vector<float>& values, const std::vector<float>& exact) {
  double difference = 0, norm = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    difference += std::pow(values[i] - exact[i], 2);
    norm += std::pow(exact[i], 2);
  }
  return std::sqrt(difference / norm);
}

bool round_trip(const Format& format, std::vector<float>& x) {
  // The caller owns all memory. The library says how much a copy needs.
  NVTETensor quantized = describe(format.scaling, format.dtype);
  NVTECopySizes sizes;
  check(nvte_get_copy_sizes(&quantized, /*columnwise=*/0, &sizes));
  std::vector<uint8_t> codes(sizes.data_rows * sizes.data_row_bytes);
  std::vector<uint8_t> scales(sizes.scale_rows * sizes.scale_row_bytes);
  float amax = 0;  // NVFP4's second level of scaling
  quantized.rowwise = {codes.data(), scales.data(), &amax};

  std::vector<float> restored(x.size());
  const NVTETensor input = view(x), output = view(restored);
  check(nvte_quantize(&input, &quantized, /*stream=*/nullptr));
  check(nvte_dequantize(&quantized, &output, /*stream=*/nullptr));

  const double bits = 8.0 * (codes.size() + scales.size()) / x.size();
  const double error = relative_error(restored, x);
  std::printf("%s: %.2f bits a value, %.1f%% error\n", format.name, bits, 100 * error);
  return error > format.least_error && error < format.most_error;
}

}  // namespace

int main() {
  std::mt19937 generator(0);
  std::normal_distribution<float> gaussian;
  std::vector<float> x(kRows * kCols);
  for (float& value : x) value = gaussian(generator);

  const bool mxfp8 = round_trip({"MXFP8", kNVTEMXFP8, kNVTEFloat8E4M3, 0.02, 0.03}, x);
  const bool nvfp4 = round_trip({"NVFP4", kNVTENVFP4, kNVTEFloat4E2M1, 0.09, 0.10}, x);
  return mxfp8 && nvfp4 ? EXIT_SUCCESS : EXIT_FAILURE;
}
