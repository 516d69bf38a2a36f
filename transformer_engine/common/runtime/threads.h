#pragma once

#include <cstdint>
#include <functional>

namespace te {

// Runs task(0) ... task(count - 1) on the host's threads. `elements` is the size of the whole job,
// which decides how many threads are worth starting. Tasks must not throw.
void parallel_for(int64_t count, int64_t elements, const std::function<void(int64_t)>& task);

}  // namespace te
