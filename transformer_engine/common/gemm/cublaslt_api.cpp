#include "gemm/cublaslt_api.h"

#include "runtime/error.h"
#include "runtime/platform.h"

namespace te::lt {

Api bind(void* library) {
  const auto find = [&](const char* name) {
    void* symbol = find_symbol(library, name);
    if (!symbol) fail(kNVTENotSupported, "the cuBLASLt library has no ", name);
    return symbol;
  };
  Api api;
#define TE_BIND(name, result, parameters) \
  api.name = reinterpret_cast<decltype(api.name)>(find("cublasLt" #name));
  TE_CUBLASLT_FUNCTIONS(TE_BIND)
#undef TE_BIND
  return api;
}

void check(const Api& api, Status status, const char* what) {
  if (status == kSuccess) return;
  fail(kNVTERuntimeError, "cuBLASLt failed in ", what, ": ", api.GetStatusString(status),
       " (CUBLASLT_LOG_LEVEL=1 prints its reason)");
}

}  // namespace te::lt
