// Rotary embeddings, for Python.
#pragma once

#include <transformer_engine/rotary.h>

#include <array>

#include "calls.h"

namespace te::binding {

using Axes = std::array<int64_t, 4>;
using HeadsFields = std::tuple<Address, Axes>;
using TableFields = std::tuple<int64_t, Address, Address, int64_t, int64_t>;

inline NVTEHeads to_heads(const HeadsFields& fields) {
  const auto& [data, strides] = fields;
  return {to_pointer(data), {strides[0], strides[1], strides[2], strides[3]}};
}

inline void rotate_heads(int device, int dtype, const std::array<int64_t, 5>& shape,
                         const TableFields& tables, bool interleaved, bool transposed,
                         const HeadsFields& from, const HeadsFields& to, Address stream) {
  const auto [width, cos, sin, outer_stride, inner_stride] = tables;
  const NVTERotation rotation{device,
                              static_cast<NVTEDType>(dtype),
                              {shape[0], shape[1], shape[2], shape[3]},
                              shape[4],
                              width,
                              interleaved,
                              transposed,
                              to_pointer<float>(cos),
                              to_pointer<float>(sin),
                              {outer_stride, inner_stride}};
  const NVTEHeads input = to_heads(from), output = to_heads(to);
  check(nvte_rotate(&rotation, &input, &output, to_stream(stream)));
}

}  // namespace te::binding
