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
