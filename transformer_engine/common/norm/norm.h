// LayerNorm and RMSNorm. The forward pass is a row's statistics, then a cast that applies them.
#pragma once

#include "runtime/vector.h"

namespace te {

struct Norm {
  float *mean, *rstd;
  Vector gamma, beta;
  float gamma_offset;

  bool vectorized() const { return is_aligned(gamma.data, 16) && is_aligned(beta.data, 16); }

  template <int N>
  TE_HOST_DEVICE void load_gains(int64_t col, float (&gains)[N]) const {
    gamma.load(col, gains);
    TE_UNROLL
    for (float& gain : gains) gain += gamma_offset;
  }

  struct Row {
    float mean, rstd;

    template <int N>
    TE_HOST_DEVICE void standardize(float (&values)[N]) const {
      TE_UNROLL
      for (float& value : values) value = (value - mean) * rstd;
    }
  };

  TE_HOST_DEVICE Row row(int64_t index) const { return {mean ? mean[index] : 0.f, rstd[index]}; }
};

// Checks the norm of the rows of x.
Norm view_norm(const NVTENorm* norm, const Matrix& x);

}  // namespace te
