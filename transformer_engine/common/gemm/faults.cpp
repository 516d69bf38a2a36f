#include "gemm/faults.h"

#include <algorithm>

namespace te {
namespace {

constexpr int kAlgorithm66 = 66;

bool is_within(int version, int first, int fixed) { return version >= first && version < fixed; }

// cuBLAS 12.8.5, 12.9.2, 13.1.1 and 13.2.2 are patches of the releases before them.
bool lacks_patch(int version) {
  return version < 120805 || is_within(version, 120900, 120902) ||
         is_within(version, 130000, 130101) || is_within(version, 130200, 130202);
}

bool has_tensor_memory(int compute_capability) { return is_within(compute_capability, 100, 120); }

// The elements of K in a pipeline stage. A fixed number of stages comes with 8 or a multiple of it.
int64_t stage_size(int32_t stages_id) {
  constexpr int kAutomatic[] = {8, 16, 32, 64, 128, 256, 768};
  if (stages_id < lt::kStages8xAuto || stages_id > lt::kStages768xAuto) return 8;
  return kAutomatic[stages_id - lt::kStages8xAuto];
}

int64_t bits_of_type(lt::DataType type) {
  if (type == lt::kF32) return 32;
  if (type == lt::kF16 || type == lt::kBF16) return 16;
  return type == lt::kE2M1 ? 4 : 8;
}

int64_t largest_leading_bytes(const Matmul& matmul) {
  return std::max({matmul.a.ld * bits_of_type(matmul.a.type),
                   matmul.b.ld * bits_of_type(matmul.b.type),
                   std::max(matmul.ldc, matmul.ldd) * bits_of_type(matmul.d_type)}) /
         8;
}

// 5807900, 5943783: corrupt results while another kernel uses Tensor Memory. No library can know
// what other streams run.
bool races_for_tensor_memory(const NVTEDeviceFacts& facts) {
  return has_tensor_memory(facts.compute_capability) && lacks_patch(facts.cublaslt_version);
}

// CUB-9572: a leading dimension's bytes are counted in 32 bits.
bool overflows_leading_dimension(const NVTEDeviceFacts& facts, const Matmul& matmul) {
  return lacks_patch(facts.cublaslt_version) && largest_leading_bytes(matmul) > INT32_MAX;
}

// 6580689: wrong sums when K's splits are whole stages with a remainder.
bool drops_remainder_of_k(const NVTEDeviceFacts& facts, int64_t k, const AlgoConfig& algo) {
  return facts.cublaslt_version < 130800 && algo.splits > 1 && k % algo.splits != 0 &&
         k / algo.splits % stage_size(algo.stages_id) == 0;
}

// CUB-10573: wrong NVFP4 results with the deepest stages.
bool breaks_deep_nvfp4_stages(const NVTEDeviceFacts& facts, const Matmul& matmul,
                              const AlgoConfig& algo) {
  const int sm = facts.compute_capability, version = facts.cublaslt_version;
  return (sm == 103 || sm == 107) && matmul.a.type == lt::kE2M1 &&
         algo.stages_id == lt::kStages768xAuto &&
         (is_within(version, 130501, 130602) || is_within(version, 130700, 130800));
}

// Before CUDA 13.2, NVFP4 on SM103 is wrong unless m is a multiple of 64.
bool breaks_ragged_nvfp4(const NVTEDeviceFacts& facts, const Matmul& matmul) {
  return facts.compute_capability == 103 && facts.cublaslt_version < 130400 &&
         matmul.a.type == lt::kE2M1 && matmul.m % 64 != 0;
}

}  // namespace

// CUB-9627, a hang when C's scale is zero, cannot be reached: no call gives C a scale.
bool is_faulty(const NVTEDeviceFacts& facts, const Matmul& matmul, const AlgoConfig& algo) {
  if (breaks_ragged_nvfp4(facts, matmul)) return true;
  return algo.id == kAlgorithm66 &&
         (races_for_tensor_memory(facts) || overflows_leading_dimension(facts, matmul) ||
          drops_remainder_of_k(facts, matmul.k, algo) ||
          breaks_deep_nvfp4_stages(facts, matmul, algo));
}

}  // namespace te
