#include "runtime/threads.h"

#include <transformer_engine/device.h>

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

namespace {
// Starting a thread costs about as much as casting a quarter of this many elements.
constexpr int64_t kElementsPerThread = 1 << 16;
thread_local int thread_limit = 0;
}  // namespace

void nvte_set_host_threads(int count) { thread_limit = std::max(count, 0); }

// Threads live for one call: a pool would not survive the fork of a data loader.
void te::parallel_for(int64_t count, int64_t elements, const std::function<void(int64_t)>& task) {
  const int64_t limit = thread_limit > 0 ? thread_limit : std::thread::hardware_concurrency();
  const int64_t threads = std::min({limit, count, elements / kElementsPerThread});

  std::atomic<int64_t> next{0};
  const auto work = [&] {
    for (int64_t i = next++; i < count; i = next++) task(i);
  };
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (int64_t i = 1; i < threads; ++i) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // The threads that did start share the work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}
