#include "gemm/blas.h"

namespace te {
namespace {
// Enough for experts whose token counts change with every batch.
constexpr size_t kMaxCachedAlgorithms = 32768;
}  // namespace

Blas::Blas(const lt::Api& api, int device) : api_(api), device_(device) {
  const SetupScope setup(device);
  check(api_, api_.Create(&handle_), "creating a handle");
}

// Algorithm 66 gives wrong sums for some uneven splits of K, from cuBLAS 12.6.3 until CUDA 13.4
// Update 1. Which ones is not published, so it may only split K into equal runs of whole tiles.
bool Blas::is_trusted(const lt::Algo& algo, int64_t k) const {
  constexpr int kFaultyAlgorithm = 66, kTileDepth = 128;
  const auto read = [&](lt::AlgoAttribute attribute) {
    int32_t value = 0;
    size_t written = 0;
    check(api_,
          api_.MatmulAlgoConfigGetAttribute(&algo, attribute, &value, sizeof(value), &written),
          "reading an algorithm");
    return value;
  };
  const int64_t splits = read(lt::kSplitCount);
  return read(lt::kAlgoId) != kFaultyAlgorithm || splits <= 1 || k % (splits * kTileDepth) == 0;
}

std::optional<lt::Algo> Blas::ask_heuristic(const Matmul& matmul, const Descriptors& descriptors,
                                            lt::ReductionScheme schemes) const {
  constexpr int kCandidates = 8;
  lt::HeuristicResult results[kCandidates] = {};
  int count = 0;
  const lt::Status status = api_.MatmulAlgoGetHeuristic(
      handle_, descriptors.operation.get(), descriptors.a.get(), descriptors.b.get(),
      descriptors.c.get(), descriptors.d.get(), make_preference(api_, matmul, schemes).get(),
      kCandidates, results, &count);
  if (status == lt::kNotSupported) return std::nullopt;
  check(api_, status, "the heuristic");
  for (int i = 0; i < count; ++i) {
    if (results[i].state == lt::kSuccess && is_trusted(results[i].algo, matmul.k)) {
      return results[i].algo;
    }
  }
  return std::nullopt;
}

Blas::Choice& Blas::choice_for(const Matmul& matmul) {
  const Matmul::Key key = matmul.key();
  if (const auto known = choices_.find(key); known != choices_.end()) {
    known->second.descriptors.point_at(api_, matmul);
    return known->second;
  }
  const SetupScope setup(device_);
  Choice choice{Descriptors(api_, matmul), std::nullopt};
  // The other schemes round the partial sums of a split K to the output type.
  choice.algo = ask_heuristic(matmul, choice.descriptors, lt::kReduceInComputeType);
  if (!choice.algo) choice.algo = ask_heuristic(matmul, choice.descriptors, lt::kNoSplit);
  if (choices_.size() >= kMaxCachedAlgorithms) choices_.clear();
  return choices_.emplace(key, std::move(choice)).first->second;
}

bool Blas::has_kernel(const Matmul& matmul) {
  const std::lock_guard lock(mutex_);
  return choice_for(matmul).algo.has_value();
}

bool Blas::run(const Matmul& matmul, void* workspace, NVTEStream stream) {
  const std::lock_guard lock(mutex_);
  const auto& [descriptors, algo] = choice_for(matmul);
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
