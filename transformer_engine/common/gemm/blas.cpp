#include "gemm/blas.h"

#include <vector>

namespace te {
namespace {
// Enough for experts whose token counts change with every batch.
constexpr size_t kMaxCachedAlgorithms = 32768;
// A short list is quicker to get. A long one reaches past the variants of a faulty algorithm.
constexpr int kFewCandidates = 8, kManyCandidates = 256;
}  // namespace

Blas::Blas(const lt::Api& api, int device, const NVTEDeviceFacts& facts)
    : api_(api), device_(device), facts_(facts) {
  const SetupScope setup(device);
  check(api_, api_.Create(&handle_), "creating a handle");
}

AlgoConfig Blas::config_of(const lt::Algo& algo) const {
  const auto read = [&](lt::AlgoAttribute attribute) {
    int32_t value = 0;
    size_t written = 0;
    check(api_,
          api_.MatmulAlgoConfigGetAttribute(&algo, attribute, &value, sizeof(value), &written),
          "reading an algorithm");
    return value;
  };
  return {read(lt::kAlgoId), read(lt::kSplitCount), read(lt::kStagesId)};
}

std::optional<lt::Algo> Blas::ask_heuristic(const Matmul& matmul, const Descriptors& descriptors,
                                            lt::ReductionScheme schemes, int candidates) const {
  std::vector<lt::HeuristicResult> results(candidates);
  int count = 0;
  const lt::Status status = api_.MatmulAlgoGetHeuristic(
      handle_, descriptors.operation.get(), descriptors.a.get(), descriptors.b.get(),
      descriptors.c.get(), descriptors.d.get(), make_preference(api_, matmul, schemes).get(),
      candidates, results.data(), &count);
  if (status == lt::kNotSupported) return std::nullopt;
  check(api_, status, "the heuristic");
  for (int i = 0; i < count; ++i) {
    const lt::HeuristicResult& result = results[i];
    if (result.state == lt::kSuccess && !is_faulty(facts_, matmul, config_of(result.algo))) {
      return result.algo;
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
  for (const auto& [schemes, candidates] : {std::pair{lt::kReduceInComputeType, kFewCandidates},
                                            {lt::kReduceInComputeType, kManyCandidates},
                                            {lt::kNoSplit, kManyCandidates}}) {
    choice.algo = ask_heuristic(matmul, choice.descriptors, schemes, candidates);
    if (choice.algo) break;
  }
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
