// nvte_cublas_gemm_v2: prepare the operands, multiply, and finish what cuBLASLt could not.
// Quantized products always run as TN, the one layout that every card has.
#include "gemm/finish.h"
#include "gemm/library.h"
#include "gemm/operands.h"
#include "gemm/path.h"
#include "gemm/request.h"

namespace te {
namespace {

NVTEGemmPath path_of(const GemmRequest& request) {
  const Copy &a = request.a, &b = request.b;
  const NVTEDeviceFacts facts = facts_of(request.device);
  const NVTEGemmPath path = choose_path(facts, a.scaling, request.config.precision).path;
  // Before CUDA 13.2, cuBLASLt's NVFP4 on SM103 is wrong unless m is a multiple of 64. The decoded
  // product has the same operands.
  const bool faulty = facts.compute_capability == 103 && facts.cublaslt_version < 130400;
  if (faulty && a.is_fp4() && round_up(a.lines, kGemmPadding) % 64 != 0) return kNVTEPathDecoded;
  if (path == kNVTEPathSpread && !(a.power_of_two && b.power_of_two)) return kNVTEPathDecoded;
  require(path != kNVTEPathNative || a.scaling != kNVTEFP8Block2D || b.scaling != kNVTEFP8Block2D,
          "A and B both have 128x128 blocks, which SM90's tensor cores cannot multiply; give one "
          "1x128 blocks, or use the \"exact\" precision");
  // Tensor cores have no E5M2 x E5M2, and block-scaled ones cannot read a scale per row.
  const bool both_e5m2 = a.dtype == kNVTEFloat8E5M2 && b.dtype == kNVTEFloat8E5M2;
  const bool folded = a.layout == kNVTELayoutFolded || b.layout == kNVTELayoutFolded;
  require(!both_e5m2 || path == kNVTEPathDecoded,
          "A and B are both E5M2, which FP8 tensor cores cannot multiply; make one E4M3, or use "
          "the \"exact\" precision");
  require(!folded || path != kNVTEPathNative,
          "A or B has the folded layout, which is for SM90; this card needs the GEMM or plain one");
  return path;
}

bool is_narrow(lt::DataType type) {
  return type != lt::kF32 && type != lt::kF16 && type != lt::kBF16;
}

class Gemm {
 public:
  // Lays out the workspace and queues nothing.
  Gemm(const GemmRequest& request, const Scalars& scalars, Workspace& workspace)
      : request_(request),
        cublas_workspace_(workspace.take(kCublasWorkspaceBytes)),
        path_(request.quantized && !is_empty() ? path_of(request) : kNVTEPathDecoded),
        scalars_(scalars, request.a, request.b, path_, workspace) {
    if (is_empty()) return;
    if (request.quantized) {
      operands_.emplace(request.a, request.b, path_, request.d.dtype, workspace);
      operands_->describe(matmul_);
      // Block scales are applied as partial sums leave the tensor cores, which this would skip.
      const lt::ScaleMode mode = matmul_.a.scale_mode;
      matmul_.fast_accumulation = request.config.precision == kNVTEPrecisionFast &&
                                  path_ != kNVTEPathDecoded &&
                                  (mode == lt::kScalar || mode == lt::kOuterVector);
    } else {
      describe_wide_operands();
    }
    if (!can_write_d()) staged_ = workspace.take<float>(matmul_.m * matmul_.n);
  }

  void run(const Queue& queue) {
    if (is_empty()) return finish_with(nullptr, queue);
    Blas& blas = blas_of(queue.device);
    if (!staged_) return run_direct(blas, request_.c, request_.d, queue);
    can_round_early() ? run_padded(blas, queue) : run_staged(blas, queue);
  }

 private:
  bool is_empty() const { return request_.depth == 0 || request_.d.rows * request_.d.cols == 0; }

  void describe_wide_operands() {
    const Matrix &a = request_.wide_a, &b = request_.wide_b;
    matmul_.m = request_.d.cols;
    matmul_.n = request_.d.rows;
    matmul_.k = request_.depth;
    matmul_.a = {a.data, nullptr, lt_type(a.dtype), request_.transa, a.row_stride};
    matmul_.b = {b.data, nullptr, lt_type(b.dtype), request_.transb, b.row_stride};
  }

  bool can_write_type() const {
    const lt::DataType type = lt_type(request_.d.dtype);
    return is_narrow(matmul_.a.type) || type == matmul_.a.type || type == lt::kF32;
  }

  bool can_write_rows() const { return matmul_.m == request_.d.cols && request_.d.vectorized; }

  bool can_write_d() const {
    const Matrix &c = request_.c, &d = request_.d;
    if (!can_write_type()) return false;
    return !request_.quantized ||
           (can_write_rows() && matmul_.n == d.rows && (!c.data || c.vectorized));
  }

  // Whether only D's rows are too few, and nothing must be added to the product.
  bool can_round_early() const {
    const bool adds_c = scalars_.pointers[1] || scalars_.values[1] != 0.f;
    const bool whole_pieces = matmul_.m * size_of(request_.d.dtype) % 16 == 0;
    return can_write_type() && can_write_rows() && whole_pieces && !adds_c && !request_.config.bias;
  }

  void prepare(const DeviceScalars& scalars, const Queue& queue) {
    operands_ ? operands_->prepare(scalars, queue) : scalars.write(queue);
    matmul_.scalars_on_device = scalars.target != nullptr;
    matmul_.alpha = scalars.target ? scalars.target : scalars.values;
    matmul_.beta = matmul_.alpha + 1;
  }

  void aim_at(const Matrix& c, const Matrix& d) {
    matmul_.d_type = lt_type(d.dtype);
    matmul_.c = c.data;
    matmul_.ldc = c.row_stride;
    matmul_.d = d.data;
    matmul_.ldd = d.row_stride;
  }

  void run_direct(Blas& blas, const Matrix& c, const Matrix& d, const Queue& queue) {
    prepare(scalars_, queue);
    aim_at(c.data ? c : d, d);

    // Beside narrow operands and an FP32 D, the library would want the bias rounded to BF16.
    const void* bias = request_.config.bias;
    if (bias && is_aligned(bias, 16) && !(is_narrow(matmul_.a.type) && d.dtype == kNVTEFloat32)) {
      matmul_.bias = bias;
      if (blas.run(matmul_, cublas_workspace_, queue.stream)) return;
      matmul_.bias = nullptr;
    }
    multiply(blas, queue);
    if (bias) finish({nullptr, 0, d, d, bias, 1.f, nullptr}, queue);
  }

  // The library writes D's type, which for 16 bits halves the traffic of `run_staged`.
  void run_padded(Blas& blas, const Queue& queue) {
    const Matrix scratch{staged_, request_.d.dtype, matmul_.n, matmul_.m, matmul_.m, 1, true};
    run_direct(blas, scratch, scratch, queue);
    copy_rows(scratch, request_.d, queue);
  }

  // The product goes to padded FP32 scratch memory, so that D is still rounded once.
  void run_staged(Blas& blas, const Queue& queue) {
    DeviceScalars without_beta = scalars_;
    without_beta.pointers[1] = nullptr;
    without_beta.values[1] = 0.f;
    prepare(without_beta, queue);
    const Matrix scratch{staged_, kNVTEFloat32, matmul_.n, matmul_.m, matmul_.m, 1, true};
    aim_at(scratch, scratch);
    multiply(blas, queue);
    finish_with(staged_, queue);
  }

  void finish_with(const float* product, const Queue& queue) const {
    finish({product, matmul_.m, request_.c, request_.d, request_.config.bias, scalars_.values[1],
            scalars_.pointers[1]},
           queue);
  }

  void multiply(Blas& blas, const Queue& queue) const {
    if (blas.run(matmul_, cublas_workspace_, queue.stream)) return;
    fail(kNVTENotSupported, "cuBLASLt has no kernel for this ", name_of(request_.a.scaling),
         " product (M ", matmul_.n, ", N ", matmul_.m, ", K ", matmul_.k,
         "). CUBLASLT_LOG_LEVEL=1 prints its reason. Upgrade cuBLASLt, or take the decoded product "
         "with the \"exact\" precision or, on Blackwell, NVTE_DISABLE_NATIVE_BLOCK_SCALING=1");
  }

  const GemmRequest& request_;
  void* cublas_workspace_;
  NVTEGemmPath path_;
  DeviceScalars scalars_;
  std::optional<Operands> operands_;
  Matmul matmul_{};
  float* staged_ = nullptr;
};

}  // namespace
}  // namespace te

using namespace te;

NVTEStatus nvte_cublas_gemm_v2(int transa, int transb, const float* alpha, const NVTETensor* A,
                               const NVTETensor* B, const float* beta, const NVTETensor* C,
                               const NVTETensor* D, NVTEWorkspace workspace,
                               const NVTEMatmulConfig* config, NVTEStream stream) {
  return guarded([&] {
    const GemmRequest request(transa, transb, A, B, C, D, config);
    const bool on_device = request.config.scalars_on_device;
    require(C || !beta || (!on_device && *beta == 0.f),
            "C is NULL, so beta must be NULL or a host 0");
    require(workspace.data && is_aligned(workspace.data, kWorkspaceAlignment),
            "workspace.data is NULL or not 256-byte aligned");
    const DeviceScope scope(request.device);
    Workspace pieces(workspace.data);
    Gemm gemm(request, {alpha, beta, on_device}, pieces);
    require(workspace.bytes >= pieces.used(), "workspace has ", workspace.bytes,
            " bytes; this product needs ", pieces.used());
    gemm.run({request.device, stream});
  });
}

NVTEStatus nvte_cublas_gemm_workspace_size(int transa, int transb, const NVTETensor* A,
                                           const NVTETensor* B, const NVTETensor* C,
                                           const NVTETensor* D, const NVTEMatmulConfig* config,
                                           size_t* bytes) {
  return guarded([&] {
    const GemmRequest request(transa, transb, A, B, C, D, config);
    Workspace pieces(nullptr);
    const Gemm gemm(request, {}, pieces);
    deref(bytes, "bytes") = pieces.used();
  });
}
