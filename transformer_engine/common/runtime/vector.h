// One value per column of a matrix. Its type is known only at run time: a norm's weights and a bias
// need not have the type of the activations.
#pragma once

#include <transformer_engine/fusion.h>

#include "runtime/gpu.h"
#include "runtime/tensor.h"

namespace te {

struct Vector {
  void* data;
  NVTEDType dtype;

  // A run of more than one value must be aligned.
  template <int N>
  TE_HOST_DEVICE void load(int64_t first, float (&values)[N]) const {
    if (dtype == kNVTEFloat32) return load_run(static_cast<const float*>(data) + first, values);
    if (dtype == kNVTEFloat16) return load_run(static_cast<const F16*>(data) + first, values);
    load_run(static_cast<const BF16*>(data) + first, values);
  }

  TE_HOST_DEVICE void store(int64_t index, float value) const {
    if (dtype == kNVTEFloat32) static_cast<float*>(data)[index] = value;
    if (dtype == kNVTEFloat16) static_cast<F16*>(data)[index] = narrow<F16>(value);
    if (dtype == kNVTEBFloat16) static_cast<BF16*>(data)[index] = narrow<BF16>(value);
  }
};

// Checks the vector, unless its data is null.
Vector view_vector(const NVTEVector& vector, const char* name);

// Adds up the rows of `parts`, a [count, cols] matrix of partial sums, in a fixed order.
void sum_parts(const float* parts, int64_t count, int64_t cols, const Vector& sums,
               const Queue& queue);

}  // namespace te
