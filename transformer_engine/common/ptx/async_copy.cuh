// Asynchronous copies from global to shared memory (SM80 and later).
#pragma once

#include <cstdint>

namespace te::ptx {

// Copies `bytes` (0 to 16) and fills the rest of the 16 with zeros. Both addresses are aligned.
__device__ __forceinline__ void copy_async_16(void* shared, const void* global, int bytes) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global),
               "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void wait_for_async_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace te::ptx
