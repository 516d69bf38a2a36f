// The asynchronous matrix product of a warpgroup (sm_90a only). Each of its four warps has 16 rows.
#pragma once

#include "formats/fp8.h"
#include "ptx/mma.cuh"

namespace te::ptx {

// An operand in shared memory, whose rows of 64 or 128 bytes are swizzled as the copy engine does
// it. The product sums along those rows, or down them if kTransposed.
template <bool kTransposed>
struct SharedOperand {
  uint64_t descriptor;
};

// `panel_bytes` leads from a transposed operand's row to its continuation.
template <bool kTransposed, int kRowBytes, int kPanelBytes>
__device__ __forceinline__ SharedOperand<kTransposed> shared_operand(uint32_t sixteenths) {
  static_assert(kRowBytes == 64 || kRowBytes == 128);
  constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : 2, kEightRows = 8 * kRowBytes / 16;
  constexpr uint32_t kLeading = kTransposed ? kPanelBytes / 16 : 1;
  return {kSwizzle << 62 | kEightRows << 32 | (sixteenths + (kLeading << 16))};
}

// Orders this warp's writes of registers before the products that follow.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Makes a group of the products since the last one.
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns once all groups but the latest kPending are done.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the register across the instructions above.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// wgmma<T>(d, a, b, add): d[64, n] = a[64, 16] b[16, n], plus d if `add`. With E4M3 the
// depth is 32, `a` is in registers and `b` is not transposed. An asm statement can only
// spell out its registers, so there is one overload for each n and each place of `a`.

// clang-format off
#define TE_BLOCK(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define TE_BLOCKS(i) TE_BLOCK(i), TE_BLOCK(i + 1), TE_BLOCK(i + 2), TE_BLOCK(i + 3)
#define TE_SUMS_32 TE_BLOCKS(0)
#define TE_SUMS_64 TE_SUMS_32, TE_BLOCKS(4)
#define TE_SUMS_96 TE_SUMS_64, TE_BLOCKS(8)
#define TE_SUMS_128 TE_SUMS_96, TE_BLOCKS(12)
#define TE_SUMS_160 TE_SUMS_128, TE_BLOCKS(16)
#define TE_SUMS_192 TE_SUMS_160, TE_BLOCKS(20)
#define TE_SUMS_256 TE_SUMS_192, TE_BLOCKS(24), TE_BLOCKS(28)
#define TE_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define TE_NAMES_64 TE_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TE_NAMES_96 TE_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define TE_NAMES_128 TE_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TE_NAMES_160 TE_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define TE_NAMES_192 TE_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define TE_NAMES_256 TE_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108" \
    ",%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define TE_INSTRUCTION(n, kind, add, operands, ...)                                      \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #add ", 0;\n"                        \
               "wgmma.mma_async.sync.aligned.m64n" #n kind " {" TE_NAMES_##n "}, "       \
               operands ";\n}" : TE_SUMS_##n : __VA_ARGS__)

#define TE_EITHER_TYPE(n, ...)                                                           \
  if constexpr (std::is_same_v<T, BF16>) {                                               \
    TE_INSTRUCTION(n, "k16.f32.bf16.bf16", __VA_ARGS__);                                 \
  } else {                                                                               \
    static_assert(std::is_same_v<T, F16>, "this form of wgmma takes only BF16 or FP16"); \
    TE_INSTRUCTION(n, "k16.f32.f16.f16", __VA_ARGS__);                                   \
  }

#define TE_A "r"(int{add}), "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "l"(b.descriptor)
#define TE_A_NAMES(i1, i2, i3, i4, i5) "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1"

// i0 to i6 number the inputs, which follow the n / 2 sums.
#define TE_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                          \
  template <class T, bool kA, bool kB>                                                   \
  __device__ __forceinline__ void wgmma(float (&d)[n / 8][4], SharedOperand<kA> a,       \
                                        SharedOperand<kB> b, bool add) {                 \
    TE_EITHER_TYPE(n, i0, "%" #i1 ", %" #i2 ", p, 1, 1, %" #i3 ", %" #i4, "r"(int{add}), \
                   "l"(a.descriptor), "l"(b.descriptor), "n"(int{kA}), "n"(int{kB}))     \
  }                                                                                      \
  template <class T, bool kB>                                                            \
  __device__ __forceinline__ void wgmma(float (&d)[n / 8][4], const Matrices& a,         \
                                        SharedOperand<kB> b, bool add) {                 \
    if constexpr (std::is_same_v<T, E4M3>) {                                             \
      static_assert(!kB);                                                                \
      TE_INSTRUCTION(n, "k32.f32.e4m3.e4m3", i0, TE_A_NAMES(i1, i2, i3, i4, i5), TE_A);  \
    } else {                                                                             \
      TE_EITHER_TYPE(n, i0, TE_A_NAMES(i1, i2, i3, i4, i5) ", %" #i6, TE_A, "n"(int{kB})) \
    }                                                                                    \
  }

// d and `more`, its eight further columns, += a b in E4M3.
#define TE_WIDER_WGMMA(n, wider, i0, i1, i2, i3, i4, i5)                                 \
  __device__ __forceinline__ void wgmma(float (&d)[n / 8][4], float (&more)[4],          \
                                        const Matrices& a, SharedOperand<false> b) {     \
    constexpr bool add = true;                                                           \
    TE_INSTRUCTION(wider, "k32.f32.e4m3.e4m3", i0, TE_A_NAMES(i1, i2, i3, i4, i5), TE_A); \
  }
#define TE_MORE "+f"(more[0]), "+f"(more[1]), "+f"(more[2]), "+f"(more[3])
#define TE_SUMS_72 TE_SUMS_64, TE_MORE
#define TE_SUMS_136 TE_SUMS_128, TE_MORE
#define TE_NAMES_72 TE_NAMES_64 ",%32,%33,%34,%35"
#define TE_NAMES_136 TE_NAMES_128 ",%64,%65,%66,%67"

TE_WIDER_WGMMA(64, 72, 36, 37, 38, 39, 40, 41)
TE_WIDER_WGMMA(128, 136, 68, 69, 70, 71, 72, 73)
TE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
TE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
TE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
TE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
TE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
TE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace te::ptx
