// Turns two quantized copies into what cuBLASLt multiplies on a path.
#pragma once

#include <optional>

#include "gemm/matmul.h"
#include "gemm/outliers.h"
#include "runtime/gpu.h"
#include "runtime/tensor.h"
#include "runtime/workspace.h"

namespace te {

lt::DataType lt_type(NVTEDType dtype);

// The caller's alpha and beta, each null for its default.
struct Scalars {
  const float *alpha, *beta;
  bool on_device;
};

// Makes the alpha and beta that cuBLASLt reads from the device, with the tensor scales
// that it does not apply itself.
struct DeviceScalars {
  const float* pointers[2];  // on the device, or null for the values below
  float values[2];
  const float *scale_a = nullptr, *scale_b = nullptr;
  float unit = 1.f;    // what their product is counted in
  float factor = 1.f;  // a power of two
  float* target;       // [alpha, beta], or null if the host's values will do

  DeviceScalars(const Scalars& scalars, const Copy& a, const Copy& b, NVTEGemmPath path,
                Workspace& workspace);
  TE_HOST_DEVICE void operator()(uint32_t = 0, uint32_t = 0) const {
    float alpha = pointers[0] ? *pointers[0] : values[0];
    if (scale_a) alpha = multiply(multiply(multiply(alpha, *scale_a), *scale_b), unit);
    target[0] = multiply(alpha, factor);
    target[1] = pointers[1] ? *pointers[1] : values[1];
  }
  void write(const Queue& queue) const;
};

class Operands {
 public:
  // Only reserves workspace. `a` and `b` have the same length.
  Operands(const Copy& a, const Copy& b, NVTEGemmPath path, NVTEDType output, Workspace& workspace);

  // The GEMM's output is [b.lines, a.lines], or larger by some padding.
  void describe(Matmul& matmul) const;

  // Queues the conversions, and the writing of `scalars` if they have a target.
  void prepare(DeviceScalars scalars, const Queue& queue) const;

  // Completes a finished D on the folded path, and does nothing on the others.
  void add_outliers(const Matrix& d, const DeviceScalars& scalars, const Queue& queue) const;

 private:
  template <class Out>
  void decode(const DeviceScalars& scalars, const Queue& queue) const;

  NVTEGemmPath path_;
  Copy sources_[2], targets_[2];  // a decoded target has only data, dtype and the stored sizes
  std::optional<Outliers> outliers_;
};

}  // namespace te
