// The check of attention's integer arrays, for Python.
#pragma once

#include <transformer_engine/attn_indices.h>

#include <vector>

#include "attention.h"

namespace te::binding::attention {

using SideFields = std::tuple<int64_t, int64_t, Address, Address>;
using IndicesFields =
    std::tuple<int, int64_t, int64_t, SideFields, SideFields, int64_t, int64_t, BlocksFields>;
using ResultFields = std::tuple<RowsFields, int64_t, int64_t, int64_t, int>;

inline NVTEAttnSide to_side(const SideFields& fields) {
  const auto [rows, longest, cu_seqlens, lengths] = fields;
  return {rows, longest, to_integers(cu_seqlens), to_integers(lengths)};
}

inline void check_indices(const IndicesFields& fields,
                          const std::vector<ResultFields>& results_fields, Address stream) {
  const auto& [device, batch, heads, queries, keys, list_width, patterns, blocks] = fields;
  const NVTEAttnIndices indices{device,        batch,      heads,    to_side(queries),
                                to_side(keys), list_width, patterns, to_blocks(blocks)};
  std::vector<NVTEAttnResult> results;
  for (const auto& [tensor, rows, result_heads, width, element_size] : results_fields) {
    results.push_back({to_rows(tensor), rows, result_heads, width, element_size});
  }
  check(nvte_attn_check_indices(&indices, results.data(), int(results.size()), to_stream(stream)));
}

}  // namespace te::binding::attention
