// TMA: asynchronous bulk copies between global and shared memory (SM90 and later). Loads complete
// on an mbarrier. They name .shared::cta, because .shared::cluster becomes a call into the driver
// on SM120; multicast is in cluster.cuh.
#pragma once

#include <cstdint>

namespace te::ptx {

// Loads one box of a 4-D tensor map. Elements outside the tensor arrive as zeros.
__device__ __forceinline__ void tma_load_4d(uint32_t shared, const void* map, uint32_t barrier,
                                            int x0, int x1, int x2, int x3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared),
      "l"(map), "r"(barrier), "r"(x0), "r"(x1), "r"(x2), "r"(x3)
      : "memory");
}

// Loads contiguous bytes. Both addresses and the size are multiples of 16.
__device__ __forceinline__ void bulk_load(uint32_t shared, const void* global, int bytes,
                                          uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared),
      "l"(global), "r"(bytes), "r"(barrier)
      : "memory");
}

// Stores one box of a 4-D tensor map. Elements outside the tensor are not written, provided that
// its rows are multiples of 16 bytes.
__device__ __forceinline__ void tma_store_4d(uint32_t shared, const void* map, int x0, int x1,
                                             int x2, int x3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
          shared),
      "l"(map), "r"(x0), "r"(x1), "r"(x2), "r"(x3)
      : "memory");
}

// Closes a group of the stores that this thread has issued since the last commit.
__device__ __forceinline__ void tma_store_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but this thread's latest kPending groups have read their shared memory. Their
// writes to global memory may still be in flight, and finish before the kernel does.
template <int kPending>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace te::ptx
