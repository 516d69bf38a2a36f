// Instructions on the bytes of a word, and on its two 16-bit halves (SM80 and later).
#pragma once

#include <cstdint>

namespace te::ptx {

// Byte permute: nibble i of `choice` selects the result's byte i from the eight bytes of (low,
// high). Adding 8 to the nibble gives that byte's sign bit, repeated eight times.
__device__ __forceinline__ uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  uint32_t word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(choice));
  return word;
}

// Takes the bits that are set in `mask` from a, and the others from b.
__device__ __forceinline__ uint32_t blend(uint32_t mask, uint32_t a, uint32_t b) {
  uint32_t word;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(word) : "r"(mask), "r"(a), "r"(b));
  return word;
}

// Returns half 0 or 1 of a pair in both halves. This is free if a multiplication uses the result.
__device__ __forceinline__ uint32_t repeat_half(uint32_t pair, int half) {
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half ? high : low));
  return pair;
}

// Both multiplications keep subnormals.

__device__ __forceinline__ uint32_t multiply_bf16x2(uint32_t a, uint32_t b) {
  uint32_t pair;  // SM80 has no BF16 multiply, and adding -0 changes nothing
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000u));
  return pair;
}

__device__ __forceinline__ uint32_t multiply_f16x2(uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

}  // namespace te::ptx
