// The linear passes. Each is one call from Python: it sizes its memory, has Python allocate it, and
// runs.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <transformer_engine/linear.h>
#include <transformer_engine/weight_only.h>

#include "calls.h"

namespace te::binding::linear {

namespace py = pybind11;

using SpecFields = std::tuple<int, int, int, bool, bool, bool, bool, bool, float>;
using PlanFields = std::tuple<SpecFields, SpecFields, SpecFields, int>;
using LayerFields =
    std::tuple<PlanFields, int64_t, int64_t, int64_t, std::vector<int64_t>, bool, bool, bool>;
using StateFields = std::optional<std::tuple<Address, Address, Address, Address>>;
using ForwardGroup = std::tuple<TensorFields, Address, StateFields, StateFields>;
using BackwardGroup =
    std::tuple<std::optional<TensorFields>, VectorFields, float, VectorFields, StateFields>;

inline NVTECastSpec to_spec(const SpecFields& fields) {
  const auto [dtype, scaling, layout, hadamard, power_of_two, square, floor, keep_nonfinite,
              epsilon] = fields;
  return {static_cast<NVTEDType>(dtype),
          static_cast<NVTEScalingMode>(scaling),
          static_cast<NVTELayout>(layout),
          hadamard,
          power_of_two,
          square,
          floor,
          keep_nonfinite,
          epsilon};
}

// The result points into `fields`.
inline NVTELinear to_layer(const LayerFields& fields, size_t groups) {
  const auto& [plan, as_mxfp8_from, n, k, offsets, quantized_weights, wants_dx, wants_dw] = fields;
  const auto& [x, w, dy, precision] = plan;
  if (offsets.size() != groups + 1) throw std::invalid_argument("offsets and groups do not match");
  return {to_spec(x),
          to_spec(w),
          to_spec(dy),
          static_cast<NVTEMatmulPrecision>(precision),
          as_mxfp8_from,
          n,
          k,
          static_cast<int32_t>(groups),
          offsets.data(),
          quantized_weights,
          wants_dx,
          wants_dw};
}

inline NVTECastState to_state(const StateFields& fields) {
  if (!fields) return {};
  const auto [scale, amax, has_history, seed] = *fields;
  return {to_pointer<float>(scale), to_pointer<float>(amax), to_pointer<uint8_t>(has_history),
          to_pointer<uint64_t>(seed)};
}

// A contiguous matrix.
inline NVTETensor to_matrix(const VectorFields& fields, int64_t rows, int64_t cols, int device) {
  const NVTEVector values = to_vector(fields);
  return {device,
          values.dtype,
          kNVTEHighPrecision,
          kNVTELayoutPlain,
          0,
          rows,
          cols,
          cols,
          1,
          {values.data, nullptr, nullptr},
          {},
          0};
}

// The main stream comes first.
class Streams {
 public:
  explicit Streams(const std::vector<Address>& addresses) {
    for (const Address address : addresses) streams_.push_back(to_stream(address));
  }
  operator NVTEStreams() const {
    return {streams_.at(0), streams_.data() + 1, static_cast<int32_t>(streams_.size() - 1)};
  }

 private:
  std::vector<NVTEStream> streams_;
};

// `allocate(bytes)` returns a tensor and its address.
using Allocation = std::pair<py::object, Address>;

// Workspace that lasts until the work on it has been queued, as PyTorch's allocator requires.
struct Scratch {
  Scratch(size_t bytes, const py::handle& allocate) {
    constexpr size_t kAlignment = 256;
    if (bytes == 0) return;
    Address address = 0;
    std::tie(tensor, address) = allocate(bytes + kAlignment).cast<Allocation>();
    workspace = {to_pointer((address + kAlignment - 1) / kAlignment * kAlignment), bytes};
  }

  py::object tensor;
  NVTEWorkspace workspace{};
};

template <auto kSize, auto kRun, class Pass>
void run(const NVTELinear& layer, const Pass& pass, const py::handle& allocate,
         const Streams& streams) {
  size_t bytes = 0;
  check(kSize(&layer, &pass, streams, &bytes));
  const Scratch scratch(bytes, allocate);
  const py::gil_scoped_release without_gil;
  check(kRun(&layer, &pass, scratch.workspace, streams));
}

// Returns the tensor that holds `saved`, or None if nothing is saved.
inline py::object forward(const LayerFields& fields, const TensorFields& x,
                          const std::optional<NormFields>& norm_fields,
                          const std::optional<ActivationFields>& activation_fields,
                          const VectorFields& y, const std::vector<ForwardGroup>& group_fields,
                          const py::handle& allocate, const std::vector<Address>& streams) {
  const NVTELinear layer = to_layer(fields, group_fields.size());
  std::vector<NVTELinearFwdGroup> groups;
  for (const auto& [w, bias, x_state, w_state] : group_fields) {
    groups.push_back({to_tensor(w), to_pointer(bias), to_state(x_state), to_state(w_state)});
  }
  size_t bytes = 0;
  check(nvte_linear_saved_size(&layer, &bytes));
  const auto [saved, address] =
      bytes ? allocate(bytes).cast<Allocation>() : Allocation{py::none(), 0};

  const auto norm = norm_fields ? to_norm(*norm_fields) : NVTENorm{};
  const auto activation = activation_fields ? to_activation(*activation_fields) : NVTEActivation{};
  const NVTETensor input = to_tensor(x);
  const NVTELinearFwd pass{input,
                           to_matrix(y, input.rows, layer.n, input.device),
                           norm_fields ? &norm : nullptr,
                           activation_fields ? &activation : nullptr,
                           groups.data(),
                           to_pointer(address)};
  run<nvte_linear_fwd_workspace_size, nvte_linear_fwd>(layer, pass, allocate, Streams(streams));
  return saved;
}

inline void backward(const LayerFields& fields, const TensorFields& dy,
                     const std::optional<ActivationFields>& activation_fields,
                     const std::optional<TensorFields>& y_fields, const VectorFields& dx,
                     const std::vector<BackwardGroup>& group_fields, Address saved,
                     const py::handle& allocate, const std::vector<Address>& streams) {
  const NVTELinear layer = to_layer(fields, group_fields.size());
  const NVTETensor gradient = to_tensor(dy), y = y_fields ? to_tensor(*y_fields) : NVTETensor{};
  std::vector<NVTELinearBwdGroup> groups;
  for (const auto& [w, dw, beta, dbias, state] : group_fields) {
    groups.push_back({w ? to_tensor(*w) : NVTETensor{},
                      to_matrix(dw, layer.n, layer.k, gradient.device), beta, to_vector(dbias),
                      to_state(state)});
  }
  const auto activation = activation_fields ? to_activation(*activation_fields) : NVTEActivation{};
  const NVTELinearBwd pass{gradient,
                           to_matrix(dx, gradient.rows, layer.k, gradient.device),
                           activation_fields ? &activation : nullptr,
                           y_fields ? &y : nullptr,
                           groups.data(),
                           to_pointer(saved)};
  run<nvte_linear_bwd_workspace_size, nvte_linear_bwd>(layer, pass, allocate, Streams(streams));
}

inline void weight_only_gemm(const TensorFields& x_fields, const TensorFields& w_fields,
                             Address bias, const TensorFields& y_fields, const py::handle& allocate,
                             Address stream) {
  const NVTETensor x = to_tensor(x_fields), w = to_tensor(w_fields), y = to_tensor(y_fields);
  size_t bytes = 0;
  check(nvte_weight_only_workspace_size(x.rows, &w, &bytes));
  const Scratch scratch(bytes, allocate);
  const py::gil_scoped_release without_gil;
  check(nvte_weight_only_gemm(&x, &w, to_pointer(bias), &y, scratch.workspace, to_stream(stream)));
}

inline void define(py::module_& module) {
  module.def("linear_fwd", forward);
  module.def("linear_bwd", backward);
  module.def("weight_only_gemm", weight_only_gemm);
}

}  // namespace te::binding::linear
