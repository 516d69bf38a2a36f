// Tensors that own their memory, on the host or on a GPU.
#pragma once

#include <gtest/gtest.h>
#include <transformer_engine/fusion.h>
#include <transformer_engine/gemm.h>

#include <cmath>
#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "formats/high_precision.h"

#ifdef HAS_CUDA
#include <cuda_runtime.h>
#endif

#define ASSERT_OK(call) ASSERT_EQ(call, kNVTESuccess) << nvte_last_error()
#define EXPECT_OK(call) EXPECT_EQ(call, kNVTESuccess) << nvte_last_error()

inline void expect_failure(NVTEStatus status, const std::string& words) {
  ASSERT_NE(status, kNVTESuccess) << words;
  EXPECT_NE(std::string(nvte_last_error()).find(words), std::string::npos) << nvte_last_error();
}

// Starts as 0xFF, which is NaN in every float format. A GPU buffer is its own allocation, of the
// exact size, so that compute-sanitizer sees any access past it.
class Buffer {
 public:
  Buffer(int device, size_t bytes) : device_(device), bytes_(bytes) {
    if (bytes == 0) return;
    if (device == kNVTEHost) {
      constexpr std::align_val_t kAlignment{256};
      memory_.reset(operator new(bytes, kAlignment),
                    [](void* p) { operator delete(p, kAlignment); });
      std::memset(data(), 0xFF, bytes);
      return;
    }
#ifdef HAS_CUDA
    void* memory = nullptr;
    EXPECT_EQ(cudaMalloc(&memory, bytes), cudaSuccess);
    memory_.reset(memory, cudaFree);
    cudaMemset(memory, 0xFF, bytes);
#endif
  }

  template <class T>
  Buffer(int device, const std::vector<T>& values) : Buffer(device, values.size() * sizeof(T)) {
    copy(data(), values.data());
  }

  void* data() const { return memory_.get(); }

  template <class T = uint8_t>
  std::vector<T> read() const {
    std::vector<T> values(bytes_ / sizeof(T));
    copy(values.data(), data());
    return values;
  }

 private:
  void copy(void* to, const void* from) const {
    if (bytes_ == 0) return;
    if (device_ == kNVTEHost) std::memcpy(to, from, bytes_);
#ifdef HAS_CUDA
    if (device_ != kNVTEHost)
      EXPECT_EQ(cudaMemcpy(to, from, bytes_, cudaMemcpyDefault), cudaSuccess);
#endif
  }

  int device_;
  size_t bytes_;
  std::shared_ptr<void> memory_;
};

struct Wide {
  Wide(Buffer memory, int device, NVTEDType dtype, int64_t rows, int64_t cols) : buffer(memory) {
    tensor = {device, dtype, kNVTEHighPrecision, kNVTELayoutPlain, 0, rows, cols, cols, 1, {},
              {},     0};
    tensor.rowwise.data = buffer.data();
  }
  Wide(int device, NVTEDType dtype, int64_t rows, int64_t cols)
      : Wide(Buffer(device, rows * cols * (dtype == kNVTEFloat32 ? 4 : 2)), device, dtype, rows,
             cols) {}
  Wide(int device, const std::vector<float>& values, int64_t rows, int64_t cols)
      : Wide(Buffer(device, values), device, kNVTEFloat32, rows, cols) {}

  Buffer buffer;
  NVTETensor tensor;
};

struct Kind {
  NVTEScalingMode scaling;
  NVTEDType dtype;
  NVTELayout layout;
  int hadamard = 0;
  int power_of_two_scales = 0;
};

// Both copies.
struct Narrow {
  Narrow(int device, const Kind& kind, int64_t rows, int64_t cols)
      : tensor{device, kind.dtype, kind.scaling, kind.layout, kind.hadamard,           rows, cols,
               0,      0,          {},           {},          kind.power_of_two_scales} {
    const auto allocate = [&](size_t bytes) { return buffers.emplace_back(device, bytes).data(); };
    for (const int columnwise : {0, 1}) {
      NVTECopySizes sizes;
      EXPECT_OK(nvte_get_copy_sizes(&tensor, columnwise, &sizes));
      (columnwise ? tensor.columnwise : tensor.rowwise) = {
          allocate(sizes.data_rows * sizes.data_row_bytes),
          allocate(sizes.scale_rows * sizes.scale_row_bytes),
          static_cast<float*>(allocate(kind.scaling == kNVTENVFP4 ? 4 : 0))};
    }
    if (kind.scaling == kNVTEFP8) config.amax = static_cast<float*>(allocate(4));
  }

  std::vector<Buffer> buffers;
  NVTETensor tensor;
  NVTEQuantizationConfig config{};  // the least that the format needs
};

inline std::vector<float> gaussian(size_t count, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

template <class T>
Buffer narrowed(int device, const std::vector<float>& values) {
  std::vector<T> result;
  for (const float value : values) result.push_back(te::narrow<T>(value));
  return {device, result};
}

inline Wide gaussian_matrix(int device, NVTEDType dtype, int rows, int cols, unsigned seed) {
  const std::vector<float> values = gaussian(rows * cols, seed);
  const Buffer memory = dtype == kNVTEFloat32   ? Buffer(device, values)
                        : dtype == kNVTEFloat16 ? narrowed<te::F16>(device, values)
                                                : narrowed<te::BF16>(device, values);
  return {memory, device, dtype, rows, cols};
}

template <class T>
double relative_error(const std::vector<float>& got, const std::vector<T>& expected) {
  double difference = 0, size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    difference += std::pow(double{got[i]} - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(difference / size);
}
