// A checked call of nvte_weight_only_gemm.
#pragma once

#include <transformer_engine/weight_only.h>

#include "runtime/gpu.h"
#include "runtime/tensor.h"

namespace te::weight_only {

struct Request {
  Matrix x, y;
  Copy w;
  const void* bias;
};

// launch.cu implements these, and a host-only build refuses them.
size_t workspace_size(int64_t tokens, const Copy& w, int device);
void multiply(const Request& request, void* workspace, const Queue& queue);

}  // namespace te::weight_only
