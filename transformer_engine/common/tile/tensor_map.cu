#include <cuda.h>
#include <cuda_runtime.h>

#include "formats/bits.h"
#include "runtime/error.h"
#include "tile/tensor_map.h"

namespace te::tile {
namespace {

// The core does not link the driver's library, so it asks the CUDA runtime for the function.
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

// TMA only moves the bytes, so the element's size is all that matters.
CUtensorMapDataType data_type(int element_bytes) {
  if (element_bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

// Drivers up to 595 at least set a bit that makes Blackwell fault on a strided tensor in an
// allocation below 128 KB. This is the remedy in NVIDIA's release notes for 595.71.05.
void work_around_small_tensors(TensorMap& map, int element_bytes, const cuuint64_t* sizes,
                               const cuuint64_t* strides) {
  uint64_t bytes = element_bytes * sizes[0];
  for (int axis = 1; axis < 4; ++axis) bytes += (sizes[axis] - 1) * strides[axis - 1];
  if (bytes < 128 * 1024) map.opaque[1] &= ~(uint64_t{1} << 21);
}

}  // namespace

TensorMap make_tensor_map(int compute_capability, const GlobalTensor& tensor, const Box& box) {
  static const auto encode = find_encoder();
  const cuuint64_t sizes[] = {cuuint64_t(tensor.cols), cuuint64_t(tensor.rows.size),
                              cuuint64_t(tensor.inner_batch.size),
                              cuuint64_t(tensor.outer_batch.size)};
  // The encoder checks the stride of an axis of size 1 too, so such an axis gets a valid one.
  const auto stride_bytes = [&](const GlobalTensor::Axis& axis) -> cuuint64_t {
    if (axis.size == 1) return round_up(tensor.cols * box.element_bytes, 16);
    return axis.stride * box.element_bytes;
  };
  const cuuint64_t strides[] = {stride_bytes(tensor.rows), stride_bytes(tensor.inner_batch),
                                stride_bytes(tensor.outer_batch)};
  const cuuint32_t box_sizes[] = {cuuint32_t(box.cols), cuuint32_t(box.rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const CUtensorMapSwizzle swizzle =
      box.cols * box.element_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  alignas(128) CUtensorMap map;
  const CUresult status =
      encode(&map, data_type(box.element_bytes), 4, const_cast<void*>(tensor.data), sizes, strides,
             box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(kNVTERuntimeError, "cuTensorMapEncodeTiled failed with error ", int{status});
  }
  auto result = bit_cast<TensorMap>(map);
  if (compute_capability / 10 == 12) {
    work_around_small_tensors(result, box.element_bytes, sizes, strides);
  }
  return result;
}

}  // namespace te::tile
