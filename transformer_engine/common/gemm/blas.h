// cuBLASLt on one device: its handle and the algorithms chosen so far.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "gemm/matmul.h"
#include "runtime/gpu.h"

namespace te {

class Blas {
 public:
  // The device must be current.
  Blas(const lt::Api& api, int device);

  bool has_kernel(const Matmul& matmul);

  // Returns false, having done nothing, if the library has no kernel for this.
  bool run(const Matmul& matmul, void* workspace, NVTEStream stream);

 private:
  std::optional<lt::Algo> choose(const Matmul& matmul, const Descriptors& descriptors);

  const lt::Api api_;
  const int device_;
  lt::Handle* handle_ = nullptr;  // kept until exit, when CUDA may already be gone
  std::mutex mutex_;
  std::map<Matmul::Key, std::optional<lt::Algo>> algorithms_;
};

}  // namespace te
