#include "gemm/blas.h"

namespace te {
namespace {
// Enough for any model with fixed shapes, and a bound when every batch has its own.
constexpr size_t kMaxCachedAlgorithms = 8192;
}  // namespace

Blas::Blas(const lt::Api& api, int device) : api_(api), device_(device) {
  const SetupScope setup(device);
  check(api_, api_.Create(&handle_), "creating a handle");
}

std::optional<lt::Algo> Blas::choose(const Matmul& matmul, const Descriptors& descriptors) {
  const Matmul::Key key = matmul.key();
  const std::lock_guard lock(mutex_);
  if (const auto known = algorithms_.find(key); known != algorithms_.end()) return known->second;

  const SetupScope setup(device_);
  lt::HeuristicResult result{};
  int count = 0;
  const lt::Status status =
      api_.MatmulAlgoGetHeuristic(handle_, descriptors.operation.get(), descriptors.a.get(),
                                  descriptors.b.get(), descriptors.c.get(), descriptors.d.get(),
                                  make_preference(api_, matmul).get(), 1, &result, &count);
  if (status != lt::kNotSupported) check(api_, status, "the heuristic");
  const bool found = status == lt::kSuccess && count > 0 && result.state == lt::kSuccess;

  if (algorithms_.size() >= kMaxCachedAlgorithms) algorithms_.clear();
  return algorithms_[key] = found ? std::optional(result.algo) : std::nullopt;
}

bool Blas::has_kernel(const Matmul& matmul) {
  return choose(matmul, Descriptors(api_, matmul)).has_value();
}

bool Blas::run(const Matmul& matmul, void* workspace, NVTEStream stream) {
  const Descriptors descriptors(api_, matmul);
  const std::optional<lt::Algo> algo = choose(matmul, descriptors);
  if (!algo) return false;
  check(api_,
        api_.Matmul(handle_, descriptors.operation.get(), matmul.alpha, matmul.a.data,
                    descriptors.a.get(), matmul.b.data, descriptors.b.get(), matmul.beta, matmul.c,
                    descriptors.c.get(), matmul.d, descriptors.d.get(), &*algo, workspace,
                    kCublasWorkspaceBytes, static_cast<lt::Stream*>(stream)),
        "the product");
  return true;
}

}  // namespace te
