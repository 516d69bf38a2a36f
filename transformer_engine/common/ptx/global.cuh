// Reads of global memory that C++ cannot express.
#pragma once

#include <cstdint>

namespace te::ptx {

// Loads 16 aligned bytes if `wanted`, and returns zeros otherwise. The load is predicated: written
// as branches, several such loads would wait for each other.
__device__ __forceinline__ uint4 load_or_zeros(const void* global, bool wanted) {
  uint4 words{};
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      "setp.ne.u32 p, %5, 0;\n"
      "@p ld.global.v4.u32 {%0, %1, %2, %3}, [%4];\n"
      "}"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(global), "r"(uint32_t{wanted}));
  return words;
}

__device__ __forceinline__ uint16_t load_or_zero(const uint16_t* global, bool wanted) {
  uint16_t value = 0;
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      "setp.ne.u32 p, %2, 0;\n"
      "@p ld.global.u16 %0, [%1];\n"
      "}"
      : "+h"(value)
      : "l"(global), "r"(uint32_t{wanted}));
  return value;
}

__device__ __forceinline__ void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

}  // namespace te::ptx
