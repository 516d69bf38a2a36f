// The entry points: locking, object lifetimes, counters, and turning refusals into statuses.
#include "api.h"

#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "attributes.h"
#include "gemm.h"
#include "problem.h"
#include "refusal.h"
#include "rules.h"

namespace lt_mock {
namespace {

// Handles are serial numbers that are never reused, so a stale one is refused instead of aliasing
// a newer object.
template <typename Key, typename Object>
class Registry {
 public:
  Registry(const char* kind, Status if_missing) : kind_(kind), if_missing_(if_missing) {}

  void create(Key* key, const Object& object) {
    require_valid(key != nullptr, "nowhere to store the new ", kind_);
    *key = reinterpret_cast<Key>(++serial_);
    objects_.emplace(*key, object);
  }

  Object& at(Key key) {
    const auto found = objects_.find(key);
    if (found == objects_.end()) {
      throw Refusal{if_missing_, concat("the ", kind_, " is null, destroyed or was never created")};
    }
    return found->second;
  }

  void destroy(Key key) {
    if (key == nullptr) return;  // cuBLASLt accepts a null descriptor here, as free does.
    at(key);
    objects_.erase(key);
  }

 private:
  const char* kind_;
  Status if_missing_;
  uintptr_t serial_ = 0;
  std::map<Key, Object> objects_;
};

struct Context {};

constexpr int32_t kStages128xAuto = 36;

// What mock_reset replaces.
struct Scenario {
  Platform platform;
  bool refuse_bias = false;
  bool refuse_all = false;
  bool refuse_checks = false;
  bool refuse_narrow = false;
  bool only_66_is_narrow = false;
  int32_t variants_of_66 = 1;
  int32_t split_k = 1;
  int32_t stages_id = kStages128xAuto;
  bool refuse_with_zero_count = false;
  std::string last_refusal;
  int64_t heuristic_calls = 0;
  int64_t fast_accum_calls = 0;
  int64_t algorithm_66_calls = 0;
  std::map<std::pair<int, int>, int64_t> matmul_calls;  // by type and scale mode of A
};

struct State {
  std::mutex mutex;
  Scenario scenario;
  Registry<Handle, Context> handles{"handle", kNotInitialized};
  Registry<DescHandle, Desc> descs{"matmul descriptor", kInvalidValue};
  Registry<LayoutHandle, Layout> layouts{"matrix layout", kInvalidValue};
  Registry<PreferenceHandle, Preference> preferences{"preference", kInvalidValue};
  std::vector<Plan> plans;
};

// Never destroyed, because callers release their handles from static destructors.
State& state() {
  static State* const instance = new State;
  return *instance;
}

template <typename Body>
auto locked(Body body) {
  const std::lock_guard<std::mutex> lock(state().mutex);
  return body(state());
}

template <typename Body>
Status guarded(Body body) {
  return locked([&](State& s) {
    try {
      body(s);
      return kSuccess;
    } catch (const Refusal& refusal) {
      s.scenario.last_refusal = refusal.reason;
      return refusal.status;
    }
  });
}

// An algo is this tag, which tells it from zeroed or uninitialised memory, and an index of a plan.
constexpr uint64_t kAlgoTag = 0xA160'D0B1'E5CA'1ED5;

Algo make_algo(State& s, const Plan& plan) {
  s.plans.push_back(plan);
  return {{kAlgoTag, s.plans.size() - 1}};
}

Plan& plan_of(State& s, const Algo& algo) {
  require_valid(algo.data[0] == kAlgoTag && algo.data[1] < s.plans.size(),
                "the algo did not come from the heuristic");
  return s.plans[algo.data[1]];
}

Problem gather(State& s, DescHandle desc, LayoutHandle a, LayoutHandle b, LayoutHandle c,
               LayoutHandle d) {
  return {s.descs.at(desc), s.layouts.at(a), s.layouts.at(b), s.layouts.at(c), s.layouts.at(d)};
}

// Best first. As in the real library, algorithm 66 splits K whatever reduction schemes are allowed.
std::vector<Plan> offer(const Scenario& scenario, const Problem& problem,
                        const Preference& preference) {
  std::vector<Plan> plans(scenario.variants_of_66,
                          {problem, preference, 66, scenario.split_k, scenario.stages_id});
  if (!(scenario.only_66_is_narrow && problem.narrow())) {
    plans.push_back({problem, preference, 21, 1, 0});
  }
  return plans;
}

void check_options(const Scenario& scenario, const Problem& problem) {
  require_kernel(!scenario.refuse_all, "no kernel: mock_refuse_all is on");
  require_kernel(!(scenario.refuse_narrow && problem.narrow()),
                 "no 8- or 4-bit kernel: mock_refuse_narrow is on");
  require_kernel(!(scenario.refuse_bias && problem.has_bias()),
                 "no kernel with a bias epilogue: mock_refuse_bias is on");
}

}  // namespace

extern "C" {

Status cublasLtCreate(Handle* handle) {
  return guarded([&](State& s) { s.handles.create(handle, {}); });
}

Status cublasLtDestroy(Handle handle) {
  return guarded([&](State& s) { s.handles.destroy(handle); });
}

size_t cublasLtGetVersion(void) {
  return locked([](State& s) { return s.scenario.platform.version; });
}

const char* cublasLtGetStatusString(Status status) {
  switch (status) {
    case kSuccess:
      return "success";
    case kNotInitialized:
      return "the library was not initialized";
    case kInvalidValue:
      return "an invalid value was used as an argument";
    case kNotSupported:
      return "the requested functionality is not supported";
  }
  return "unknown status";
}

Status cublasLtMatmulDescCreate(DescHandle* desc, ComputeType compute_type, DataType scale_type) {
  Desc initial;
  initial.compute_type = compute_type;
  initial.scale_type = scale_type;
  return guarded([&](State& s) { s.descs.create(desc, initial); });
}

Status cublasLtMatmulDescDestroy(DescHandle desc) {
  return guarded([&](State& s) { s.descs.destroy(desc); });
}

Status cublasLtMatmulDescSetAttribute(DescHandle desc, DescAttribute attribute, const void* buffer,
                                      size_t size) {
  return guarded([&](State& s) {
    find_field(s.descs.at(desc), attribute, s.scenario.platform).set(buffer, size);
  });
}

Status cublasLtMatmulDescGetAttribute(DescHandle desc, DescAttribute attribute, void* buffer,
                                      size_t size, size_t* size_written) {
  return guarded([&](State& s) {
    const Field field = find_field(s.descs.at(desc), attribute, s.scenario.platform);
    require_valid(size != 0 || size_written, "a size query needs somewhere to store the size");
    if (size != 0) field.get(buffer, size);
    if (size_written) *size_written = field.size;
  });
}

Status cublasLtMatrixLayoutCreate(LayoutHandle* layout, DataType type, uint64_t rows, uint64_t cols,
                                  int64_t ld) {
  return guarded([&](State& s) {
    s.layouts.create(layout, {type, static_cast<int64_t>(rows), static_cast<int64_t>(cols), ld});
  });
}

Status cublasLtMatrixLayoutDestroy(LayoutHandle layout) {
  return guarded([&](State& s) { s.layouts.destroy(layout); });
}

Status cublasLtMatmulPreferenceCreate(PreferenceHandle* preference) {
  return guarded([&](State& s) { s.preferences.create(preference, {}); });
}

Status cublasLtMatmulPreferenceDestroy(PreferenceHandle preference) {
  return guarded([&](State& s) { s.preferences.destroy(preference); });
}

Status cublasLtMatmulPreferenceSetAttribute(PreferenceHandle preference,
                                            PreferenceAttribute attribute, const void* buffer,
                                            size_t size) {
  return guarded(
      [&](State& s) { find_field(s.preferences.at(preference), attribute).set(buffer, size); });
}

Status cublasLtMatmulAlgoGetHeuristic(Handle handle, DescHandle desc, LayoutHandle a_layout,
                                      LayoutHandle b_layout, LayoutHandle c_layout,
                                      LayoutHandle d_layout, PreferenceHandle preference,
                                      int requested_count, HeuristicResult results[],
                                      int* returned_count) {
  bool zero_count = false;
  const Status status = guarded([&](State& s) {
    ++s.scenario.heuristic_calls;
    zero_count = s.scenario.refuse_with_zero_count;
    s.handles.at(handle);
    require_valid(requested_count > 0 && results && returned_count,
                  "the heuristic needs room for a result and for the count");
    *returned_count = 0;
    const Problem problem = gather(s, desc, a_layout, b_layout, c_layout, d_layout);
    const Preference& preferred = s.preferences.at(preference);
    check_problem(s.scenario.platform, problem);
    check_preference(problem, preferred);
    check_options(s.scenario, problem);
    for (const Plan& plan : offer(s.scenario, problem, preferred)) {
      if (*returned_count == requested_count) break;
      results[(*returned_count)++] = {
          make_algo(s, plan), preferred.workspace_bytes, kSuccess, 1.0f, {}};
    }
  });
  return status == kNotSupported && zero_count ? kSuccess : status;
}

Status cublasLtMatmulAlgoCheck(Handle handle, DescHandle desc, LayoutHandle a_layout,
                               LayoutHandle b_layout, LayoutHandle c_layout, LayoutHandle d_layout,
                               const Algo* algo, HeuristicResult* result) {
  return guarded([&](State& s) {
    s.handles.at(handle);
    require_valid(algo && result, "the check needs an algo and room for a result");
    const Problem problem = gather(s, desc, a_layout, b_layout, c_layout, d_layout);
    check_problem(s.scenario.platform, problem);
    require_kernel(!s.scenario.refuse_checks, "mock_refuse_checks is on");
    Plan& plan = plan_of(s, *algo);
    plan.accepted.push_back(problem);
    *result = {{}, plan.preference.workspace_bytes, kSuccess, 1.0f, {}};
  });
}

Status cublasLtMatmulAlgoConfigGetAttribute(const Algo* algo, int32_t attribute, void* buffer,
                                            size_t size, size_t* written) {
  return guarded([&](State& s) {
    require_valid(algo && buffer && written && size == sizeof(int32_t), "a bad algo or buffer");
    require_valid(attribute == 0 || attribute == 2 || attribute == 6, "algo attribute ", attribute,
                  " is not modelled");
    const Plan& plan = plan_of(s, *algo);
    *static_cast<int32_t*>(buffer) = attribute == 0   ? plan.id
                                     : attribute == 2 ? plan.splits
                                                      : plan.stages_id;
    *written = size;
  });
}

Status cublasLtMatmul(Handle handle, DescHandle desc, const void* alpha, const void* a,
                      LayoutHandle a_layout, const void* b, LayoutHandle b_layout, const void* beta,
                      const void* c, LayoutHandle c_layout, void* d, LayoutHandle d_layout,
                      const Algo* algo, void* workspace, size_t workspace_size, void* /*stream*/) {
  return guarded([&](State& s) {
    s.handles.at(handle);
    const Problem problem = gather(s, desc, a_layout, b_layout, c_layout, d_layout);
    const Buffers buffers{alpha, beta, a, b, c, d, workspace, workspace_size};
    check_problem(s.scenario.platform, problem);
    check_buffers(problem, buffers);
    if (algo) {
      check_plan(plan_of(s, *algo), problem, buffers);
      s.scenario.algorithm_66_calls += plan_of(s, *algo).id == 66;
    } else {
      check_options(s.scenario, problem);  // Without an algo, cuBLASLt asks the heuristic itself.
    }
    multiply(problem, buffers);
    ++s.scenario.matmul_calls[{problem.a.type, problem.desc.a_scale.mode}];
    if (problem.desc.fast_accum != 0) ++s.scenario.fast_accum_calls;
  });
}

void mock_reset(int compute_capability, size_t version) {
  locked([&](State& s) {
    s.scenario = Scenario();
    s.scenario.platform = {compute_capability, version};
  });
}

void mock_refuse_bias(int refuse) {
  locked([&](State& s) { s.scenario.refuse_bias = refuse != 0; });
}

void mock_shape_algorithm_66(int variants, int splits, int stages_id) {
  locked([&](State& s) {
    s.scenario.variants_of_66 = variants;
    s.scenario.split_k = splits;
    s.scenario.stages_id = stages_id;
  });
}

void mock_only_66_is_narrow(int on) {
  locked([&](State& s) { s.scenario.only_66_is_narrow = on != 0; });
}

void mock_refuse_narrow(int refuse) {
  locked([&](State& s) { s.scenario.refuse_narrow = refuse != 0; });
}

void mock_refuse_checks(int refuse) {
  locked([&](State& s) { s.scenario.refuse_checks = refuse != 0; });
}

void mock_refuse_all(int refuse) {
  locked([&](State& s) { s.scenario.refuse_all = refuse != 0; });
}

void mock_refuse_with_zero_count(int on) {
  locked([&](State& s) { s.scenario.refuse_with_zero_count = on != 0; });
}

const char* mock_last_refusal(void) {
  thread_local std::string copy;  // Another thread may be refused while this one reads.
  copy = locked([](State& s) { return s.scenario.last_refusal; });
  return copy.c_str();
}

int64_t mock_heuristic_calls(void) {
  return locked([](State& s) { return s.scenario.heuristic_calls; });
}

int64_t mock_matmul_calls(int a_data_type, int a_scale_mode) {
  return locked([&](State& s) {
    int64_t total = 0;
    for (const auto& [key, calls] : s.scenario.matmul_calls) {
      const bool type_matches = a_data_type == -1 || a_data_type == key.first;
      const bool mode_matches = a_scale_mode == -1 || a_scale_mode == key.second;
      if (type_matches && mode_matches) total += calls;
    }
    return total;
  });
}

int64_t mock_algorithm_66_calls(void) {
  return locked([](State& s) { return s.scenario.algorithm_66_calls; });
}

int64_t mock_fast_accum_calls(void) {
  return locked([](State& s) { return s.scenario.fast_accum_calls; });
}

}  // extern "C"

}  // namespace lt_mock
