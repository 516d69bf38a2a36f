// The table of formats that a cast can write.
#pragma once

#include "cast/folded.h"
#include "cast/fp8.h"
#include "cast/mxfp8.h"
#include "cast/nvfp4.h"

namespace te {

// Sets the tensor amaxes or line scales to the value that the first pass raises them from. The body
// of a for_each over (2 copies, longest()).
struct ResetMaxima {
  TE_HOST_DEVICE explicit ResetMaxima(const CastJob& job)
      : row(job.row), col(job.col), skip(job.skip) {
    if (job.amax && !job.scale) {
      row.values = job.amax;
      row.count = 1;
    }
  }

  TE_HOST_DEVICE int64_t longest() const { return row.count > col.count ? row.count : col.count; }

  TE_HOST_DEVICE void operator()(int64_t columnwise, int64_t i) const {
    const Maxima maxima = columnwise ? col : row;
    if (i < maxima.count && !(skip && *skip)) maxima.values[i] = maxima.start;
  }

  struct Maxima {
    TE_HOST_DEVICE explicit Maxima(const Copy& copy) {
      const bool folded = copy.layout == kNVTELayoutFolded;
      values = folded ? copy.float_scales() : copy.amax;
      count = values == nullptr ? 0 : folded ? copy.stored_rows : 1;
      start = folded ? folded_scale(0) : 0.f;
    }
    float* values;
    int64_t count;
    float start;
  } row, col;
  const uint8_t* skip;
};

// Calls body(TypeTag<Format>{}).
template <class Body>
void with_format(const CastJob& job, const Body& body) {
  if (job.row.scaling == kNVTENVFP4) {
    return job.seed ? body(TypeTag<Nvfp4<true>>{}) : body(TypeTag<Nvfp4<false>>{});
  }
  if (job.row.scaling == kNVTEFP8) return body(TypeTag<Fp8PerTensor>{});
  if (job.row.has_wide_blocks()) return body(TypeTag<Fp8Blocks>{});
  return job.row.layout == kNVTELayoutFolded ? body(TypeTag<Folded>{}) : body(TypeTag<Mxfp8>{});
}

}  // namespace te
