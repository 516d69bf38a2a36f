#include "gemm/request.h"

namespace te {
namespace {

const char* layout_name(bool transa, bool transb) {
  return transa ? (transb ? "TT" : "TN") : (transb ? "NT" : "NN");
}

NVTEScalingMode family_of(NVTEScalingMode scaling) {
  return scaling == kNVTEFP8Block2D ? kNVTEFP8Block1D : scaling;
}

Copy view_operand(const NVTETensor* tensor, const char* name, bool columnwise, const char* layout) {
  const Copy copy = view_copy(tensor, columnwise, name);
  require(copy.present || copy.lines * copy.length == 0, "layout ", layout, " needs the ",
          columnwise ? "columnwise" : "rowwise", " copy of ", name,
          ", which is missing; blocks must run along the summed axis, so quantize ", name,
          " with that copy too");
  return copy;
}

}  // namespace

GemmRequest::GemmRequest(bool transa, bool transb, const NVTETensor* A, const NVTETensor* B,
                         const NVTETensor* C, const NVTETensor* D, const NVTEMatmulConfig* given)
    : transa(transa), transb(transb), config(given ? *given : NVTEMatmulConfig{}) {
  const char* layout = layout_name(transa, transb);
  require(A != nullptr && B != nullptr, A ? "B" : "A", " is NULL");
  require(family_of(A->scaling) == family_of(B->scaling), "A is ", name_of(A->scaling),
          " but B is ", name_of(B->scaling));
  quantized = A->scaling != kNVTEHighPrecision;
  if (quantized) {
    a = view_operand(A, "A", !transa, layout);
    b = view_operand(B, "B", transb, layout);
    require(a.hadamard == b.hadamard, "in layout ", layout, " only ", a.hadamard ? "A" : "B",
            " carries the Hadamard transform, which cancels only if both operands do");
  } else {
    plain_a = view_output(A, "A");
    plain_b = view_output(B, "B");
    require(A->dtype == B->dtype, "A is ", name_of(A->dtype), " but B is ", name_of(B->dtype));
  }

  depth = transa ? A->cols : A->rows;
  require(depth == (transb ? B->rows : B->cols), "in layout ", layout, ", A [", A->rows, ", ",
          A->cols, "] and B [", B->rows, ", ", B->cols, "] differ along the summed axis");
  d = view_output(D, "D");
  require_shape(*D, "D", transb ? B->cols : B->rows, transa ? A->rows : A->cols);
  require_same_device(*B, "B", *A, "A");
  require_same_device(*D, "D", *A, "A");
  device = A->device;
  require(is_aligned(config.bias, size_of(d.dtype)), "bias is not aligned to its element size");

  if (!C) return;
  c = view_output(C, "C");
  require_shape(*C, "C", d.rows, d.cols);
  require_same_device(*C, "C", *A, "A");
  require(c.dtype == d.dtype, "C is ", name_of(c.dtype), " but D is ", name_of(d.dtype));
  require(c.data != d.data || c.row_stride == d.row_stride,
          "C and D start at the same address but have different row strides");
}

}  // namespace te
