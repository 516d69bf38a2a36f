#include "runtime/tensor.h"

#include <iterator>
#include <tuple>

namespace te {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 40;

template <size_t N>
const char* look_up(const char* const (&names)[N], int index) {
  return index >= 0 && static_cast<size_t>(index) < N ? names[index] : "unknown";
}

void check_extents(const NVTETensor& tensor, const char* name) {
  const bool in_range = tensor.rows >= 0 && tensor.rows <= NVTE_MAX_EXTENT && tensor.cols >= 0 &&
                        tensor.cols <= NVTE_MAX_EXTENT;
  require(in_range && tensor.rows * tensor.cols <= kMaxElements, name, " is [", tensor.rows, ", ",
          tensor.cols, "]; each extent must be 0 to ", NVTE_MAX_EXTENT,
          " and their product at most 2^40");
}

void check_high_precision_format(const NVTETensor& tensor, const char* name) {
  require(tensor.scaling == kNVTEHighPrecision, name, " must be a high-precision tensor, not ",
          name_of(tensor.scaling));
  require_high_precision(tensor.dtype, name);
}

void check_quantized_format(const NVTETensor& tensor, const char* name) {
  const bool mxfp8 = tensor.scaling == kNVTEMXFP8, nvfp4 = tensor.scaling == kNVTENVFP4;
  require(is_quantized(tensor.scaling), name, " must be MXFP8, NVFP4 or FP8, not ",
          name_of(tensor.scaling));
  const bool fp8 = tensor.dtype == kNVTEFloat8E4M3 || tensor.dtype == kNVTEFloat8E5M2;
  require(nvfp4 ? tensor.dtype == kNVTEFloat4E2M1 : fp8, name, " is ", name_of(tensor.scaling),
          ", which has no elements of dtype ", name_of(tensor.dtype));
  require(tensor.layout == kNVTELayoutPlain || tensor.layout == kNVTELayoutGemm ||
              (mxfp8 && tensor.layout == kNVTELayoutFolded),
          name, " is ", name_of(tensor.scaling), ", which has no layout ", tensor.layout);
  require(nvfp4 || !tensor.hadamard, name, ".hadamard is set, but only NVFP4 has the transform");
}

// Lines and blocks, with padding.
std::pair<int64_t, int64_t> scale_extents(const Copy& copy) {
  const int64_t blocks = ceil_div(copy.length, copy.block_length());
  switch (copy.scaling) {
    case kNVTEFP8:
      return {1, 1};
    case kNVTEFP8Block1D:
      return {round_up(copy.lines, 4), blocks};
    case kNVTEFP8Block2D:
      return {ceil_div(copy.lines, kFp8Block), round_up(blocks, 4)};
    default:
      return {round_up(copy.lines, kScaleTileLines), round_up(blocks, kScaleTileBlocks)};
  }
}

// Fills in the storage sizes from the copy's format, layout, lines and length.
void size_storage(Copy& copy) {
  int64_t stored_length = copy.length;
  copy.stored_rows = copy.lines;
  if (copy.layout != kNVTELayoutPlain) {
    stored_length = round_up(copy.length, kGemmPadding);
    copy.stored_rows = round_up(copy.lines, kGemmPadding);
  } else if (copy.hadamard) {
    stored_length = round_up(copy.length, 16);  // the transform fills a short last group
  } else if (copy.across) {
    std::swap(stored_length, copy.stored_rows);
  }
  copy.pitch = copy.is_fp4() ? ceil_div(stored_length, 2) : stored_length;
  copy.vectorized = copy.pitch % (copy.is_fp4() ? 8 : 16) == 0;
  std::tie(copy.scale_lines, copy.scale_blocks) = scale_extents(copy);
}

}  // namespace

const char* name_of(NVTEDType dtype) {
  static const char* const kNames[] = {"byte", "int16", "int32", "int64", "FP32", "FP16",
                                       "BF16", "E4M3",  "E5M2",  "E8M0",  "E2M1"};
  return look_up(kNames, dtype);
}

const char* name_of(NVTEScalingMode scaling) {
  static const char* const kNames[] = {"high precision", "MXFP8",     "NVFP4",
                                       "per-tensor FP8", "1x128 FP8", "128x128 FP8"};
  return look_up(kNames, scaling);
}

Matrix view_matrix(const NVTETensor* pointer, const char* name) {
  const NVTETensor& tensor = deref(pointer, name);
  check_high_precision_format(tensor, name);
  check_extents(tensor, name);
  require(tensor.row_stride >= 0 && tensor.col_stride >= 0, name, " has a negative stride");
  void* data = tensor.rowwise.data;
  const int64_t size = size_of(tensor.dtype);
  require(data != nullptr || tensor.rows * tensor.cols == 0, name, ".rowwise.data is NULL");
  require(is_aligned(data, size), name, ".rowwise.data is not aligned to its element size");
  // The stride of an axis of one element is arbitrary.
  const int64_t col_stride = tensor.cols > 1 ? tensor.col_stride : 1;
  const int64_t row_stride = tensor.rows > 1 ? tensor.row_stride : tensor.cols;
  const bool vectorized = col_stride == 1 && row_stride * size % 16 == 0 && is_aligned(data, 16);
  return {data, tensor.dtype, tensor.rows, tensor.cols, row_stride, col_stride, vectorized};
}

Matrix view_output(const NVTETensor* tensor, const char* name) {
  const Matrix matrix = view_matrix(tensor, name);
  const bool row_major = matrix.col_stride == 1 && matrix.row_stride >= matrix.cols;
  require(row_major || matrix.rows * matrix.cols == 0, name, " has strides (", matrix.row_stride,
          ", ", matrix.col_stride, "); its rows must be contiguous and must not overlap");
  return matrix;
}

Copy describe_copy(const NVTETensor* pointer, bool columnwise, const char* name) {
  const NVTETensor& tensor = deref(pointer, name);
  check_quantized_format(tensor, name);
  check_extents(tensor, name);
  Copy copy{};
  copy.dtype = tensor.dtype;
  copy.scaling = tensor.scaling;
  copy.layout = tensor.layout;
  copy.hadamard = columnwise && tensor.hadamard;
  copy.power_of_two = tensor.power_of_two_scales != 0;
  copy.across = columnwise && tensor.scaling == kNVTEMXFP8 && tensor.layout == kNVTELayoutPlain;
  copy.lines = columnwise ? tensor.cols : tensor.rows;
  copy.length = columnwise ? tensor.rows : tensor.cols;
  size_storage(copy);
  return copy;
}

Copy view_copy(const NVTETensor* tensor, bool columnwise, const char* name) {
  Copy copy = describe_copy(tensor, columnwise, name);
  const NVTECopy& pointers = columnwise ? tensor->columnwise : tensor->rowwise;
  copy.data = static_cast<uint8_t*>(pointers.data);
  copy.scales = static_cast<uint8_t*>(pointers.scales);
  copy.amax = copy.scaling == kNVTENVFP4 ? pointers.amax : nullptr;
  copy.present = copy.data != nullptr;
  if (!copy.present) return copy;

  const char* side = columnwise ? ".columnwise" : ".rowwise";
  require(copy.scales != nullptr, name, side, ".scales is NULL");
  require(is_aligned(copy.scales, 16), name, side, ".scales is not 16-byte aligned");
  require(copy.scaling != kNVTENVFP4 || copy.amax != nullptr, name, side, ".amax is NULL");
  require(is_aligned(copy.amax, 4), name, side, ".amax is not 4-byte aligned");
  const bool aligned = is_aligned(copy.data, 16);
  require(aligned || copy.layout == kNVTELayoutPlain, name, side, ".data is not 16-byte aligned");
  copy.vectorized = copy.vectorized && aligned;
  return copy;
}

Copy padded_like(const Copy& source, NVTELayout layout) {
  Copy copy = source;
  copy.data = copy.scales = nullptr;
  copy.layout = layout;
  copy.across = false;
  size_storage(copy);
  return copy;
}

void require_high_precision(NVTEDType dtype, const char* name) {
  require(dtype == kNVTEFloat32 || dtype == kNVTEFloat16 || dtype == kNVTEBFloat16, name,
          " has dtype ", name_of(dtype), "; expected FP32, FP16 or BF16");
}

void require_same_device(const NVTETensor& tensor, const char* name, const NVTETensor& other,
                         const char* other_name) {
  require(tensor.device == other.device, name, " is on device ", tensor.device, " but ", other_name,
          " is on device ", other.device);
}

void require_shape(const NVTETensor& tensor, const char* name, int64_t rows, int64_t cols) {
  require(tensor.rows == rows && tensor.cols == cols, name, " is [", tensor.rows, ", ", tensor.cols,
          "]; expected [", rows, ", ", cols, "]");
}

}  // namespace te

using namespace te;

NVTEStatus nvte_get_copy_sizes(const NVTETensor* tensor, int columnwise, NVTECopySizes* sizes) {
  return guarded([&] {
    const Copy copy = describe_copy(tensor, columnwise, "tensor");
    NVTECopySizes result{copy.stored_rows, copy.pitch, copy.scale_lines, copy.scale_blocks};
    if (copy.across || copy.scaling == kNVTEFP8Block1D) {
      std::swap(result.scale_rows, result.scale_row_bytes);
    }
    if (copy.has_float_scales()) result.scale_row_bytes *= sizeof(float);
    deref(sizes, "sizes") = result;
  });
}

NVTEStatus nvte_create_tensor(NVTEScalingMode scaling, NVTEDType dtype, int64_t rows, int64_t cols,
                              int device, NVTETensor** tensor) {
  return guarded([&] {
    NVTETensor*& result = deref(tensor, "tensor");
    const NVTETensor made{device, dtype, scaling, kNVTELayoutPlain, 0, rows, cols, cols, 1,
                          {},     {},    0};
    (scaling == kNVTEHighPrecision ? check_high_precision_format : check_quantized_format)(
        made, "tensor");
    check_extents(made, "tensor");
    result = new NVTETensor(made);
  });
}

NVTEStatus nvte_set_tensor_param(NVTETensor* tensor, NVTETensorParam param, void* pointer) {
  return guarded([&] {
    require(param >= kNVTERowwiseData && param <= kNVTEColumnwiseAmax, "param ", param,
            " is not an NVTETensorParam");
    const bool columnwise = param % 2 == 1;
    NVTECopy& copy =
        columnwise ? deref(tensor, "tensor").columnwise : deref(tensor, "tensor").rowwise;
    if (param <= kNVTEColumnwiseData) {
      copy.data = pointer;
    } else if (param <= kNVTEColumnwiseScaleInv) {
      copy.scales = pointer;
    } else {
      copy.amax = static_cast<float*>(pointer);
    }
  });
}

void nvte_destroy_tensor(NVTETensor* tensor) { delete tensor; }
