// The C API of the weight-only GEMM.
#include "gemm/weight_only/request.h"
#include "runtime/limits.h"
#include "runtime/workspace.h"

using namespace te;
using namespace te::weight_only;

namespace {

void check_problem(int64_t rows, const NVTETensor& w) {
  require(rows >= 0, "x has ", rows, " rows");
  support(rows <= kNVTEMaxWeightOnlyRows, "x has ", rows, " rows, above the weight-only GEMM's ",
          int{kNVTEMaxWeightOnlyRows});
  support(w.scaling == kNVTENVFP4 || (w.scaling == kNVTEMXFP8 && w.dtype == kNVTEFloat8E4M3),
          "w is ", name_of(w.scaling), " with ", name_of(w.dtype),
          " elements; expected NVFP4, or MXFP8 with E4M3");
  support(w.device != kNVTEHost, "the weight-only GEMM does not run on the host");
}

}  // namespace

NVTEStatus nvte_weight_only_workspace_size(int64_t rows, const NVTETensor* w, size_t* bytes) {
  return guarded([&] {
    const Copy copy = describe_copy(w, false, "w");
    check_problem(rows, *w);
    deref(bytes, "bytes") = workspace_size(rows, copy, w->device);
  });
}

NVTEStatus nvte_weight_only_gemm(const NVTETensor* x, const NVTETensor* w, const void* bias,
                                 const NVTETensor* y, NVTEWorkspace workspace, NVTEStream stream) {
  return guarded([&] {
    const Request request{view_matrix(x, "x"), view_output(y, "y"), view_copy(w, false, "w"), bias};
    require_shape(*x, "x", x->rows, w->cols);
    require_shape(*y, "y", x->rows, w->rows);
    require_same_device(*x, "x", *w, "w");
    require_same_device(*y, "y", *w, "w");
    require(request.x.col_stride == 1, "x.col_stride is ", x->col_stride, "; it must be 1");
    require(x->dtype == y->dtype, "x is ", name_of(x->dtype), " but y is ", name_of(y->dtype));
    require(is_aligned(bias, 2), "bias is not aligned to its element size");
    require(request.w.present || w->rows * w->cols == 0, "w has no rowwise copy");
    support(x->dtype != kNVTEFloat32, "x is FP32; the weight-only GEMM takes FP16 and BF16");
    check_problem(x->rows, *w);
    void* const memory = check_workspace(workspace, workspace_size(x->rows, request.w, w->device));
    if (y->rows * y->cols > 0) multiply(request, memory, {w->device, stream});
  });
}
