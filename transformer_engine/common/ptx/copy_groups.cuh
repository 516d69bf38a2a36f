// cp.async: asynchronous copies to shared memory, in groups that finish in order (SM80 and later).
#pragma once

#include <cstdint>

namespace te::ptx {

// When the source will be read again. L2 evicts kNever data first.
enum class Reuse { kSoon, kNever };

template <Reuse kReuse>
__device__ __forceinline__ uint64_t cache_policy() {
  uint64_t policy;
  if constexpr (kReuse == Reuse::kNever) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// The two copies below are predicated on `wanted`; inside an `if`, ptxas would recompute the
// addresses for each copy. Both addresses must be aligned to the copy's size.

// Copies 16 bytes. If `blank`, it writes zeros and reads nothing.
template <Reuse kReuse>
__device__ __forceinline__ void cp_async_16(uint32_t shared, const void* global, bool blank,
                                            bool wanted = true) {
  asm volatile(
      "{\n"
      ".reg .pred blank, wanted;\n"
      "setp.ne.b32 blank, %2, 0;\n"
      "setp.ne.b32 wanted, %3, 0;\n"
      "@wanted cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, blank, %4;\n"
      "}" ::"r"(shared),
      "l"(global), "r"(int{blank}), "r"(int{wanted}), "l"(cache_policy<kReuse>())
      : "memory");
}

// Copies `bytes` and fills the rest of the 4 with zeros. The L2 cache fetches the whole line.
__device__ __forceinline__ void cp_async_4(uint32_t shared, const void* global, int bytes,
                                           bool wanted) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %3, 0;\n"
      "@wanted cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;\n"
      "}" ::"r"(shared),
      "l"(global), "r"(bytes), "r"(int{wanted})
      : "memory");
}

__device__ __forceinline__ void cp_async_commit_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Returns when all but this thread's latest kPending groups have arrived.
template <int kPending>
__device__ __forceinline__ void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace te::ptx
