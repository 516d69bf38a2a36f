// The table of formats that a cast can write.
#pragma once

#include "cast/folded.h"
#include "cast/mxfp8.h"
#include "cast/nvfp4.h"

namespace te {

template <class T>
struct TypeTag {
  using type = T;
};

// Sets the tensor amaxes or line scales to the value that the first pass raises them from. The body
// of a for_each over (2 copies, longest()).
struct ResetMaxima {
  TE_HOST_DEVICE explicit ResetMaxima(const CastJob& job) : row(job.row), col(job.col) {}

  TE_HOST_DEVICE int64_t longest() const { return row.count > col.count ? row.count : col.count; }

  TE_HOST_DEVICE void operator()(int64_t columnwise, int64_t i) const {
    const Maxima maxima = columnwise ? col : row;
    if (i < maxima.count) maxima.values[i] = maxima.start;
  }

  struct Maxima {
    TE_HOST_DEVICE explicit Maxima(const Copy& copy) {
      const bool folded = copy.layout == kNVTELayoutFolded;
      values = folded ? copy.line_scales() : copy.amax;
      count = values == nullptr ? 0 : folded ? copy.stored_rows : 1;
      start = folded ? folded_scale(0) : 0.f;
    }
    float* values;
    int64_t count;
    float start;
  } row, col;
};

// Calls body(TypeTag<Format>{}).
template <class Body>
void with_format(const CastJob& job, const Body& body) {
  const bool e4m3 = job.row.dtype == kNVTEFloat8E4M3;
  if (job.row.scaling == kNVTENVFP4) {
    return job.seed ? body(TypeTag<Nvfp4<true>>{}) : body(TypeTag<Nvfp4<false>>{});
  }
  if (job.row.layout == kNVTELayoutFolded) {
    return e4m3 ? body(TypeTag<Folded<E4M3>>{}) : body(TypeTag<Folded<E5M2>>{});
  }
  return e4m3 ? body(TypeTag<Mxfp8<E4M3>>{}) : body(TypeTag<Mxfp8<E5M2>>{});
}

}  // namespace te
