#include <cuda.h>
#include <cuda_runtime.h>

#include "fused_attn/kernels.cuh"
#include "runtime/error.h"
#include "runtime/gpu.h"

namespace te::attn {
namespace {

// The core does not link the driver's library, so the runtime finds the function.
auto find_encoder() {
  void* function = nullptr;
  const cudaError_t status = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function,
                                                              12000, cudaEnableDefault, nullptr);
  if (status != cudaSuccess || !function) {
    cudaGetLastError();
    fail(kNVTERuntimeError, "the CUDA driver has no cuTensorMapEncodeTiled");
  }
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// Drivers up to 595 at least set a bit that makes Blackwell fault on a strided tensor in an
// allocation below 128 KB. This is the remedy in NVIDIA's release notes for 595.71.05.
void work_around_small_tensors(TensorMap& map, const cuuint64_t* sizes, const cuuint64_t* strides) {
  uint64_t bytes = 2 * sizes[0];
  for (int axis = 1; axis < 4; ++axis) bytes += (sizes[axis] - 1) * strides[axis - 1];
  if (bytes < 128 * 1024) map.opaque[1] &= ~(uint64_t{1} << 21);
}

}  // namespace

TensorMap make_tensor_map(int device, const Rows& rows, const Sequences& sequences, int heads,
                          int box_rows, int box_cols) {
  static const auto encode = find_encoder();
  const cuuint64_t sizes[] = {cuuint64_t(rows.width), cuuint64_t(sequences.rows), cuuint64_t(heads),
                              cuuint64_t(sequences.planes())};
  // An axis of one may have any stride, but the encoder checks it all the same.
  const auto bytes = [&](int axis, int64_t stride) -> cuuint64_t {
    return 2 * (sizes[axis] == 1 ? rows.width : stride);
  };
  const NVTEAttnTensor& tensor = rows.tensor;
  const cuuint64_t strides[] = {bytes(1, tensor.row_stride), bytes(2, tensor.head_stride),
                                bytes(3, tensor.batch_stride)};
  const cuuint32_t box[] = {cuuint32_t(box_cols), cuuint32_t(box_rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  alignas(128) CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, tensor.data, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             box_cols == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(kNVTERuntimeError, "cuTensorMapEncodeTiled failed with error ", int{status});
  }
  auto result = bit_cast<TensorMap>(map);
  if (card(device).compute_capability / 10 == 12) work_around_small_tensors(result, sizes, strides);
  return result;
}

}  // namespace te::attn
