// Checked views of the C API's tensors. A "line" is a row of the rowwise copy or a column of the
// columnwise copy. Scaling blocks run along it, and so does a GEMM's reduction.
#pragma once

#include <transformer_engine/transformer_engine.h>

#include "formats/high_precision.h"
#include "runtime/error.h"

namespace te {

constexpr int kGemmPadding = 32;  // whole MXFP8 blocks, and 16 bytes of FP4
constexpr int kScaleTileLines = 128, kScaleTileBlocks = 4;
constexpr int kFp8Block = 128;  // of block FP8

// A strided high-precision matrix.
struct Matrix {
  void* data;
  NVTEDType dtype;
  int64_t rows, cols, row_stride, col_stride;
  bool vectorized;  // rows are contiguous and start on 16-byte boundaries

  template <class T>
  TE_HOST_DEVICE T* at(int64_t row, int64_t col) const {
    return static_cast<T*>(data) + row * row_stride + col * col_stride;
  }
};

// One copy of a quantized tensor.
struct Copy {
  uint8_t* data;
  uint8_t* scales;
  float* amax;
  NVTEDType dtype;
  NVTEScalingMode scaling;
  NVTELayout layout;
  bool present;
  bool hadamard;
  bool power_of_two;  // every scale is one
  bool across;        // plain MXFP8 columns: lines are the columns of the stored data and scales
  bool vectorized;    // each run of 16 elements is whole and aligned
  int64_t lines, length;
  int64_t stored_rows, pitch;         // the data is [stored_rows, pitch] bytes
  int64_t scale_lines, scale_blocks;  // with padding

  TE_HOST_DEVICE bool is_fp4() const { return dtype == kNVTEFloat4E2M1; }
  TE_HOST_DEVICE bool has_float_scales() const { return scaling >= kNVTEFP8; }
  TE_HOST_DEVICE bool is_block_fp8() const { return scaling >= kNVTEFP8Block1D; }
  TE_HOST_DEVICE int block_length() const {
    return is_block_fp8() ? kFp8Block : scaling == kNVTENVFP4 ? 16 : 32;
  }
  TE_HOST_DEVICE float* float_scales() const { return reinterpret_cast<float*>(scales); }

  // The layouts that cuBLASLt reads on Hopper.
  TE_HOST_DEVICE int64_t float_scale_offset(uint32_t line, uint32_t block) const {
    if (scaling == kNVTEFP8Block1D) return block * scale_lines + line;
    return line / kFp8Block * scale_blocks + block;
  }

  TE_HOST_DEVICE int64_t scale_offset(uint32_t line, uint32_t block) const {
    if (layout != kNVTELayoutPlain) {
      const int64_t tile = line / 128 * (scale_blocks >> 2) + block / 4;
      return 512 * tile + (16 * (line % 32) + 4 * (line % 128 / 32) + block % 4);
    }
    return across ? block * scale_lines + line : line * scale_blocks + block;
  }

  int64_t data_bytes() const { return stored_rows * pitch; }
  int64_t scale_bytes() const { return scale_lines * scale_blocks * (has_float_scales() ? 4 : 1); }
};

const char* name_of(NVTEDType dtype);
const char* name_of(NVTEScalingMode scaling);
inline bool is_quantized(NVTEScalingMode scaling) {
  return scaling >= kNVTEMXFP8 && scaling <= kNVTEFP8Block2D;
}
inline int64_t size_of(NVTEDType high_precision) { return high_precision == kNVTEFloat32 ? 4 : 2; }

// These check the tensor. Their error messages call it `name`.
Matrix view_matrix(const NVTETensor* tensor, const char* name);
Matrix view_output(const NVTETensor* tensor, const char* name);  // its elements must not overlap
Copy view_copy(const NVTETensor* tensor, bool columnwise, const char* name);
Copy describe_copy(const NVTETensor* tensor, bool columnwise, const char* name);  // no pointers

// Describes a copy with the same lines in the GEMM or folded layout. Its pointers are null.
Copy padded_like(const Copy& source, NVTELayout layout);

void require_high_precision(NVTEDType dtype, const char* name);
void require_same_device(const NVTETensor& tensor, const char* name, const NVTETensor& other,
                         const char* other_name);
void require_shape(const NVTETensor& tensor, const char* name, int64_t rows, int64_t cols);

// Calls body(T{}) with the C++ type of a checked high-precision dtype.
template <class Body>
void with_high_precision_type(NVTEDType dtype, const Body& body) {
  if (dtype == kNVTEFloat32) return body(float{});
  if (dtype == kNVTEFloat16) return body(F16{});
  body(BF16{});
}

}  // namespace te
