// Calls of the C API as Python gives them: tuples of integers, which convert several times faster
// than bound objects are built.
#pragma once

#include <transformer_engine/fusion.h>
#include <transformer_engine/gemm.h>

#include <optional>
#include <stdexcept>
#include <tuple>
#include <vector>

namespace te::binding {

using Address = uintptr_t;
// Each of these lists the fields of its struct, or the arguments of its function, in order.
using CopyFields = std::tuple<Address, Address, Address>;
using TensorFields = std::tuple<int, int, int, int, bool, int64_t, int64_t, int64_t, int64_t,
                                std::optional<CopyFields>, std::optional<CopyFields>, bool>;
using VectorFields = std::tuple<Address, int>;
using NormFields = std::tuple<Address, Address, VectorFields, VectorFields, bool>;
using ActivationFields = std::tuple<int, bool, float, float, float>;
using ConfigFields =
    std::tuple<int, int, bool, bool, bool, Address, float, Address, Address, Address, int>;
using FusionFields = std::tuple<std::optional<NormFields>, std::optional<ActivationFields>,
                                std::optional<TensorFields>, VectorFields, Address>;
using QuantizeCall =
    std::tuple<TensorFields, TensorFields, ConfigFields, std::optional<FusionFields>>;
using GemmCall = std::tuple<bool, bool, TensorFields, TensorFields, TensorFields, Address, float,
                            float, int, bool>;

struct NotSupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void check(NVTEStatus status) {
  if (status == kNVTEInvalidArgument) throw std::invalid_argument(nvte_last_error());
  if (status == kNVTENotSupported) throw NotSupported(nvte_last_error());
  if (status != kNVTESuccess) throw std::runtime_error(nvte_last_error());
}

template <class T = void>
T* to_pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

inline NVTECopy to_copy(const std::optional<CopyFields>& fields) {
  if (!fields) return {};
  const auto [data, scales, amax] = *fields;
  return {to_pointer(data), to_pointer(scales), to_pointer<float>(amax)};
}

inline NVTETensor to_tensor(const TensorFields& fields) {
  const auto& [device, dtype, scaling, layout, hadamard, rows, cols, row_stride, col_stride,
               rowwise, columnwise, power_of_two_scales] = fields;
  return {device,
          static_cast<NVTEDType>(dtype),
          static_cast<NVTEScalingMode>(scaling),
          static_cast<NVTELayout>(layout),
          hadamard,
          rows,
          cols,
          row_stride,
          col_stride,
          to_copy(rowwise),
          to_copy(columnwise),
          power_of_two_scales};
}

inline NVTEVector to_vector(const VectorFields& fields) {
  return {to_pointer(std::get<0>(fields)), static_cast<NVTEDType>(std::get<1>(fields))};
}

inline NVTENorm to_norm(const NormFields& fields) {
  const auto& [mean, rstd, gamma, beta, zero_centered] = fields;
  return {to_pointer<float>(mean), to_pointer<float>(rstd), to_vector(gamma), to_vector(beta),
          zero_centered};
}

inline NVTEQuantizationConfig to_config(const ConfigFields& fields) {
  const auto [block_length, scale_dtype, square_blocks, floor_scales, keep_nonfinite, seed, epsilon,
              scale, amax, skip, passes] = fields;
  return {block_length,
          static_cast<NVTEDType>(scale_dtype),
          square_blocks,
          floor_scales,
          keep_nonfinite,
          to_pointer<uint64_t>(seed),
          epsilon,
          to_pointer<float>(scale),
          to_pointer<float>(amax),
          to_pointer<uint8_t>(skip),
          passes};
}

inline NVTEStream to_stream(Address stream) { return reinterpret_cast<NVTEStream>(stream); }

inline NVTEActivation to_activation(const ActivationFields& fields) {
  const auto [function, gated, alpha, limit, offset] = fields;
  return {static_cast<NVTEActivationFunction>(function), gated, alpha, limit, offset};
}

inline void quantize(const QuantizeCall& call, Address stream) {
  const auto& [input, output, config_fields, fusion_fields] = call;
  const NVTETensor from = to_tensor(input), to = to_tensor(output);
  const NVTEQuantizationConfig config = to_config(config_fields);
  if (!fusion_fields) return check(nvte_quantize_v2(&from, &to, &config, to_stream(stream)));

  const auto& [norm_fields, activation_fields, gradient_fields, sums, scratch] = *fusion_fields;
  const auto norm = norm_fields ? to_norm(*norm_fields) : NVTENorm{};
  const auto activation = activation_fields ? to_activation(*activation_fields) : NVTEActivation{};
  const auto gradient = gradient_fields ? to_tensor(*gradient_fields) : NVTETensor{};
  const NVTEFusion fusion{norm_fields ? &norm : nullptr, activation_fields ? &activation : nullptr,
                          gradient_fields ? &gradient : nullptr, to_vector(sums),
                          to_pointer<float>(scratch)};
  check(nvte_quantize_fused(&from, &to, &config, &fusion, to_stream(stream)));
}

template <auto kFunction>
void unary(const TensorFields& input, const TensorFields& output, Address stream) {
  const NVTETensor from = to_tensor(input), to = to_tensor(output);
  check(kFunction(&from, &to, to_stream(stream)));
}

inline void decode(const TensorFields& input, bool columnwise, const TensorFields& output,
                   Address stream) {
  const NVTETensor from = to_tensor(input), to = to_tensor(output);
  check(nvte_decode(&from, columnwise, &to, to_stream(stream)));
}

// C is D.
struct Gemm {
  explicit Gemm(const GemmCall& call) {
    const auto& [trans_a, trans_b, A, B, D, bias, given_alpha, given_beta, precision, as_mxfp8] =
        call;
    std::tie(transa, transb, alpha, beta) = std::tie(trans_a, trans_b, given_alpha, given_beta);
    a = to_tensor(A);
    b = to_tensor(B);
    d = to_tensor(D);
    config = {static_cast<NVTEMatmulPrecision>(precision), to_pointer(bias), false, as_mxfp8};
  }

  size_t workspace_size() const {
    size_t bytes = 0;
    check(nvte_cublas_gemm_workspace_size(transa, transb, &a, &b, &d, &d, &config, &bytes));
    return bytes;
  }

  void run(Address workspace, size_t bytes, Address stream) const {
    check(nvte_cublas_gemm_v2(transa, transb, &alpha, &a, &b, &beta, &d, &d,
                              {reinterpret_cast<void*>(workspace), bytes}, &config,
                              to_stream(stream)));
  }

  bool transa, transb;
  float alpha, beta;
  NVTETensor a, b, d;
  NVTEMatmulConfig config;
};

inline void gemm(const GemmCall& call, Address workspace, size_t bytes, Address stream) {
  Gemm(call).run(workspace, bytes, stream);
}

}  // namespace te::binding
