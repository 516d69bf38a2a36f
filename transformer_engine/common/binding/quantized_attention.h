// Quantized attention for Python, on the tuples of attention.h.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <transformer_engine/quantized_attn.h>

#include "attention.h"

namespace te::binding::quantized_attention {

using attention::ProblemFields;
using attention::RowsFields;
using attention::TensorsFields;

inline std::optional<std::string> why_not(const ProblemFields& fields, int mode) {
  const NVTEAttnProblem problem = attention::to_problem(fields);
  const char* reason = nvte_quantized_attn_why_not(&problem, NVTEAttnQuantization(mode));
  return reason ? std::optional<std::string>(reason) : std::nullopt;
}

inline size_t workspace_size(const ProblemFields& fields, int mode) {
  const NVTEAttnProblem problem = attention::to_problem(fields);
  size_t bytes = 0;
  check(nvte_quantized_attn_workspace_size(&problem, NVTEAttnQuantization(mode), &bytes));
  return bytes;
}

inline void forward(const ProblemFields& problem_fields, int mode,
                    const TensorsFields& tensors_fields, Address workspace, size_t bytes,
                    Address stream) {
  const NVTEAttnProblem problem = attention::to_problem(problem_fields);
  const NVTEAttnTensors tensors = attention::to_tensors(tensors_fields);
  check(nvte_quantized_attn_fwd(&problem, NVTEAttnQuantization(mode), &tensors,
                                {to_pointer(workspace), bytes}, to_stream(stream)));
}

// The addresses of NVTENvfp4AttnOperands.
inline std::vector<Address> quantize(const ProblemFields& fields, const RowsFields& q,
                                     const RowsFields& k, const RowsFields& v, Address workspace,
                                     size_t bytes, Address stream) {
  using attention::to_rows;
  const NVTEAttnProblem problem = attention::to_problem(fields);
  NVTENvfp4AttnOperands made{};
  check(nvte_nvfp4_attn_quantize(&problem, to_rows(q), to_rows(k), to_rows(v), &made,
                                 {to_pointer(workspace), bytes}, to_stream(stream)));
  return {Address(made.q),           Address(made.k),        Address(made.v),
          Address(made.q_mean),      Address(made.k_mean),   Address(made.balance),
          Address(made.query_terms), Address(made.key_terms)};
}

inline void define(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("quantized_attn_why_not", why_not);
  module.def("quantized_attn_workspace_size", workspace_size);
  module.def("quantized_attn_fwd", forward, without_gil);
  module.def("nvfp4_attn_quantize", quantize, without_gil);
}

}  // namespace te::binding::quantized_attention
