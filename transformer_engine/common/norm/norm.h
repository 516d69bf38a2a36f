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

  template <int N>
  TE_HOST_DEVICE void standardize(int64_t row, float (&values)[N]) const {
    const float centre = mean ? mean[row] : 0.f, scale = rstd[row];
    TE_UNROLL
    for (float& value : values) value = (value - centre) * scale;
  }
};

// Checks the norm of the rows of x.
Norm view_norm(const NVTENorm* norm, const Matrix& x);

}  // namespace te
