// The table of formats that a cast can write.
#pragma once

#include "cast/folded.h"
#include "cast/fp8.h"
#include "cast/mxfp8.h"
#include "cast/nvfp4.h"

namespace te {

// Zeroes a copy's amax before the first pass raises it. This is the body of a for_each over (2
// copies, 1).
struct ResetMaxima {
  TE_HOST_DEVICE explicit ResetMaxima(const CastJob& job)
      : row(job.amax && !job.scale ? job.amax : job.row.amax), col(job.col.amax), skip(job.skip) {}

  TE_HOST_DEVICE void operator()(uint32_t columnwise, uint32_t /*item*/ = 0) const {
    float* amax = columnwise ? col : row;
    if (amax && !(skip && *skip)) *amax = 0.f;
  }

  float *row, *col;
  const uint8_t* skip;
};

// Calls body(TypeTag<Format>{}).
template <class Body>
void with_format(const CastJob& job, const Body& body) {
  if (job.row.scaling == kNVTENVFP4) {
    return job.seed ? body(TypeTag<Nvfp4<true>>{}) : body(TypeTag<Nvfp4<false>>{});
  }
  if (job.row.scaling == kNVTEFP8) return body(TypeTag<Fp8PerTensor>{});
  if (job.row.is_block_fp8()) return body(TypeTag<Fp8Blocks>{});
  return job.row.layout == kNVTELayoutFolded ? body(TypeTag<Folded>{}) : body(TypeTag<Mxfp8>{});
}

}  // namespace te
