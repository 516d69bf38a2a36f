// Instructions on the bytes of a word, and on its two 16-bit halves (SM80 and later).
#pragma once

#include <cstdint>

namespace te::ptx {

// Nibble i of `choice` picks byte i among the eight of (low, high). With 8 added, it picks a byte
// filled with that one's top bit.
__device__ __forceinline__ uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  uint32_t word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(choice));
  return word;
}

// The bits of `mask` from a, and the others from b.
__device__ __forceinline__ uint32_t blend(uint32_t mask, uint32_t a, uint32_t b) {
  uint32_t word;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(word) : "r"(mask), "r"(a), "r"(b));
  return word;
}

// Half 0 or 1 of a pair, twice. A product reads its operand this way at no cost.
__device__ __forceinline__ uint32_t repeat_half(uint32_t pair, int half) {
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half ? high : low));
  return pair;
}

// Both keep subnormals.

__device__ __forceinline__ uint32_t multiply_bf16x2(uint32_t a, uint32_t b) {
  uint32_t pair;  // SM80 has no plain product, and adding -0 changes nothing
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000u));
  return pair;
}

__device__ __forceinline__ uint32_t multiply_f16x2(uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

}  // namespace te::ptx
