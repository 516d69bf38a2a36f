// The C API for Python, with no logic of its own. Tensors arrive as tuples of integers, which
// convert several times faster than bound objects are built.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <transformer_engine/cast.h>
#include <transformer_engine/gemm.h>
#include <transformer_engine/testing.h>

#include <optional>
#include <tuple>

namespace py = pybind11;

namespace {

using Address = uintptr_t;
using CopyFields = std::tuple<Address, Address, Address>;
// The fields of NVTETensor, in order.
using TensorFields = std::tuple<int, int, int, int, bool, int64_t, int64_t, int64_t, int64_t,
                                std::optional<CopyFields>, std::optional<CopyFields>>;

struct NotSupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void check(NVTEStatus status) {
  if (status == kNVTEInvalidArgument) throw std::invalid_argument(nvte_last_error());
  if (status == kNVTENotSupported) throw NotSupported(nvte_last_error());
  if (status != kNVTESuccess) throw std::runtime_error(nvte_last_error());
}

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

NVTECopy to_copy(const std::optional<CopyFields>& fields) {
  if (!fields) return {};
  const auto [data, scales, amax] = *fields;
  return {pointer(data), pointer(scales), pointer<float>(amax)};
}

NVTETensor to_tensor(const TensorFields& fields) {
  const auto& [device, dtype, scaling, layout, hadamard, rows, cols, row_stride, col_stride, rowwise,
               columnwise] = fields;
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
          to_copy(columnwise)};
}

template <auto kFunction>
void unary(const TensorFields& input, const TensorFields& output, Address stream) {
  const NVTETensor from = to_tensor(input), to = to_tensor(output);
  check(kFunction(&from, &to, pointer(stream)));
}

template <auto kProbe>
bool probe(int device) {
  int supported = 0;
  check(kProbe(device, &supported));
  return supported;
}

void quantize(const TensorFields& input, const TensorFields& output, int block_length,
              int scale_dtype, bool square_blocks, bool floor_scales, bool keep_nonfinite,
              Address seed, Address stream) {
  const NVTETensor from = to_tensor(input), to = to_tensor(output);
  const NVTEQuantizationConfig config{block_length,   static_cast<NVTEDType>(scale_dtype),
                                      square_blocks,  floor_scales,
                                      keep_nonfinite, pointer<uint64_t>(seed)};
  check(nvte_quantize_v2(&from, &to, &config, pointer(stream)));
}

void decode(const TensorFields& input, bool columnwise, const TensorFields& output,
            Address stream) {
  const NVTETensor from = to_tensor(input), to = to_tensor(output);
  check(nvte_decode(&from, columnwise, &to, pointer(stream)));
}

// Returns the workspace that the product needs, and runs it only if it was given that much. C is D.
size_t gemm(bool transa, bool transb, const TensorFields& a, const TensorFields& b,
            const TensorFields& d, Address bias, float alpha, float beta, int precision,
            Address workspace, size_t workspace_bytes, Address stream) {
  const NVTETensor A = to_tensor(a), B = to_tensor(b), D = to_tensor(d);
  const NVTEMatmulConfig config{static_cast<NVTEMatmulPrecision>(precision), pointer(bias), false};
  size_t needed = 0;
  check(nvte_cublas_gemm_workspace_size(transa, transb, &A, &B, &D, &D, &config, &needed));
  if (needed > workspace_bytes) return needed;
  check(nvte_cublas_gemm_v2(transa, transb, &alpha, &A, &B, &beta, &D, &D,
                            {pointer(workspace), workspace_bytes}, &config, pointer(stream)));
  return needed;
}

using FactsFields = std::tuple<int, int, int, bool, bool>;

FactsFields device_facts(int device) {
  NVTEDeviceFacts facts;
  check(nvte_get_device_facts(device, &facts));
  return {facts.compute_capability, facts.driver_version, facts.cublaslt_version, facts.has_kernels,
          facts.native_disabled};
}

std::tuple<int, std::string> choose_gemm_path(const FactsFields& fields, int scaling,
                                              int precision) {
  const auto [capability, driver, cublaslt, has_kernels, native_disabled] = fields;
  const NVTEDeviceFacts facts{capability, driver, cublaslt, has_kernels, native_disabled};
  NVTEGemmPath path;
  const char* reason = nullptr;
  check(nvte_choose_gemm_path(&facts, static_cast<NVTEScalingMode>(scaling),
                              static_cast<NVTEMatmulPrecision>(precision), &path, &reason));
  return {path, reason};
}

std::tuple<int64_t, int64_t, int64_t, int64_t> copy_sizes(const TensorFields& fields,
                                                          bool columnwise) {
  const NVTETensor tensor = to_tensor(fields);
  NVTECopySizes sizes;
  check(nvte_get_copy_sizes(&tensor, columnwise, &sizes));
  return {sizes.data_rows, sizes.data_row_bytes, sizes.scale_rows, sizes.scale_row_bytes};
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::register_exception<NotSupported>(module, "NotSupportedError", PyExc_RuntimeError);

  module.def("quantize", quantize, without_gil);
  module.def("dequantize", unary<nvte_dequantize>, without_gil);
  module.def("decode", decode, without_gil);
  module.def("swizzle_scaling_factors", unary<nvte_swizzle_scaling_factors>, without_gil);
  module.def("hadamard_transform", unary<nvte_hadamard_transform>, without_gil);
  module.def("gemm", gemm, without_gil);
  module.def("copy_sizes", copy_sizes);
  module.def("set_host_threads", nvte_set_host_threads);

  module.def("built_archs", nvte_built_archs);
  module.def("device_count", nvte_device_count);
  module.def("cuda_driver_version", nvte_cuda_driver_version);
  module.def("cuda_runtime_version", nvte_cuda_runtime_version);
  module.def("cublaslt_version", nvte_cublaslt_version);
  module.def("device_facts", device_facts);
  module.def("choose_gemm_path", choose_gemm_path);
  module.def("is_mxfp8_supported", probe<nvte_is_mxfp8_supported>);
  module.def("is_nvfp4_supported", probe<nvte_is_nvfp4_supported>);
  module.def("is_non_tn_fp8_gemm_supported", probe<nvte_is_non_tn_fp8_gemm_supported>);

  module.def("testing_emulate_gpu", [](const std::optional<std::string>& path, int capability) {
    check(nvte_testing_emulate_gpu(path ? path->c_str() : nullptr, capability));
  });
}
