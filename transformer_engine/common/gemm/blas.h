// cuBLASLt on one device: its handle and the algorithms chosen so far.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "gemm/faults.h"
#include "gemm/matmul.h"
#include "runtime/gpu.h"

namespace te {

class Blas {
 public:
  // The device must be current.
  Blas(const lt::Api& api, int device, const NVTEDeviceFacts& facts);

  // Kernels with a published fault do not count.
  bool has_kernel(const Matmul& matmul);

  // Returns false, having done nothing, if the library has no kernel for this.
  bool run(const Matmul& matmul, void* workspace, NVTEStream stream);

 private:
  struct Choice {
    Descriptors descriptors;
    std::optional<lt::Algo> algo;
  };

  // The mutex must be held for as long as the result is used.
  Choice& choice_for(const Matmul& matmul);
  std::optional<lt::Algo> ask_heuristic(const Matmul& matmul, const Descriptors& descriptors,
                                        lt::ReductionScheme schemes, int candidates) const;
  // The algorithm of a GEMM with slightly more rows, if cuBLASLt accepts it for this one.
  std::optional<lt::Algo> borrow_algorithm(const Matmul& matmul, const Descriptors& descriptors);
  AlgoConfig config_of(const lt::Algo& algo) const;

  const lt::Api api_;
  const int device_;
  const NVTEDeviceFacts facts_;
  lt::Handle* handle_ = nullptr;  // kept until exit, when CUDA may already be gone
  std::mutex mutex_;
  std::map<Matmul::Key, Choice> choices_;
};

}  // namespace te
