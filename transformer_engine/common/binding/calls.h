// Calls of the C API as Python gives them: tuples of integers, which convert several times faster
// than bound objects are built.
#pragma once

#include <transformer_engine/fusion.h>
#include <transformer_engine/gemm.h>

#include <optional>
#include <stdexcept>
#include <tuple>
#include <variant>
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

// Turns addresses into pointers. With `buffers`, an address is (buffer + 1) << 48 plus an offset.
struct Memory {
  static constexpr int kOffsetBits = 48;
  const std::vector<Address>* buffers = nullptr;

  template <class T = void>
  T* pointer(Address address) const {
    if (buffers && address != 0) {
      address = buffers->at((address >> kOffsetBits) - 1) + address % (Address{1} << kOffsetBits);
    }
    return reinterpret_cast<T*>(address);
  }

  NVTECopy copy(const std::optional<CopyFields>& fields) const {
    if (!fields) return {};
    const auto [data, scales, amax] = *fields;
    return {pointer(data), pointer(scales), pointer<float>(amax)};
  }

  NVTETensor tensor(const TensorFields& fields) const {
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
            copy(rowwise),
            copy(columnwise),
            power_of_two_scales};
  }

  NVTEVector vector(const VectorFields& fields) const {
    return {pointer(std::get<0>(fields)), static_cast<NVTEDType>(std::get<1>(fields))};
  }

  NVTENorm norm(const NormFields& fields) const {
    const auto& [mean, rstd, gamma, beta, zero_centered] = fields;
    return {pointer<float>(mean), pointer<float>(rstd), vector(gamma), vector(beta), zero_centered};
  }

  NVTEQuantizationConfig config(const ConfigFields& fields) const {
    const auto [block_length, scale_dtype, square_blocks, floor_scales, keep_nonfinite, seed,
                epsilon, scale, amax, skip, passes] = fields;
    return {block_length,
            static_cast<NVTEDType>(scale_dtype),
            square_blocks,
            floor_scales,
            keep_nonfinite,
            pointer<uint64_t>(seed),
            epsilon,
            pointer<float>(scale),
            pointer<float>(amax),
            pointer<uint8_t>(skip),
            passes};
  }
};

inline NVTEStream to_stream(Address stream) { return reinterpret_cast<NVTEStream>(stream); }

inline NVTEActivation to_activation(const ActivationFields& fields) {
  const auto [function, gated, alpha, limit, offset] = fields;
  return {static_cast<NVTEActivationFunction>(function), gated, alpha, limit, offset};
}

inline void quantize(const QuantizeCall& call, const Memory& memory, Address stream) {
  const auto& [input, output, config_fields, fusion_fields] = call;
  const NVTETensor from = memory.tensor(input), to = memory.tensor(output);
  const NVTEQuantizationConfig config = memory.config(config_fields);
  if (!fusion_fields) return check(nvte_quantize_v2(&from, &to, &config, to_stream(stream)));

  const auto& [norm_fields, activation_fields, gradient_fields, sums, scratch] = *fusion_fields;
  const auto norm = norm_fields ? memory.norm(*norm_fields) : NVTENorm{};
  const auto activation = activation_fields ? to_activation(*activation_fields) : NVTEActivation{};
  const auto gradient = gradient_fields ? memory.tensor(*gradient_fields) : NVTETensor{};
  const NVTEFusion fusion{norm_fields ? &norm : nullptr, activation_fields ? &activation : nullptr,
                          gradient_fields ? &gradient : nullptr, memory.vector(sums),
                          memory.pointer<float>(scratch)};
  check(nvte_quantize_fused(&from, &to, &config, &fusion, to_stream(stream)));
}

inline NVTETensor to_tensor(const TensorFields& fields) { return Memory{}.tensor(fields); }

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
  Gemm(const GemmCall& call, const Memory& memory) {
    const auto& [trans_a, trans_b, A, B, D, bias, scale_product, scale_d, precision, as_mxfp8] =
        call;
    std::tie(transa, transb, alpha, beta) = std::tie(trans_a, trans_b, scale_product, scale_d);
    a = memory.tensor(A);
    b = memory.tensor(B);
    d = memory.tensor(D);
    config = {static_cast<NVTEMatmulPrecision>(precision), memory.pointer(bias), false, as_mxfp8};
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
  Gemm(call, {}).run(workspace, bytes, stream);
}

// Calls that are converted once and run many times, on other buffers each time.
struct Program {
  std::vector<std::variant<QuantizeCall, GemmCall>> calls;

  void run(const std::vector<Address>& buffers, Address workspace, size_t bytes,
           Address stream) const {
    const Memory memory{&buffers};
    for (const auto& call : calls) {
      if (const auto* cast = std::get_if<QuantizeCall>(&call)) {
        quantize(*cast, memory, stream);
      } else {
        Gemm(std::get<GemmCall>(call), memory).run(workspace, bytes, stream);
      }
    }
  }
};

}  // namespace te::binding
