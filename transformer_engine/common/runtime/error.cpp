#include "runtime/error.h"

#include <cstdio>

namespace {
// A fixed buffer, so that reporting an allocation failure cannot fail.
thread_local char last_error[1024];
}  // namespace

NVTEStatus te::record_error(NVTEStatus status, const char* message) noexcept {
  std::snprintf(last_error, sizeof(last_error), "%s", message);
  return status;
}

const char* nvte_last_error() { return last_error; }
