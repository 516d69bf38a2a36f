// What each lane of the NVFP4 attention kernel hands to the block-scaled instruction, against the
// traits that NVIDIA's CuTe has for it. CuTe numbers a place as line + lines * depth.
#include <gtest/gtest.h>

#include <cute/tensor.hpp>
// The order matters to CuTe.
#include <cute/atom/mma_atom.hpp>
#include <cute/atom/mma_traits_sm120.hpp>

#include "fused_attn/nvfp4/tiles.h"

namespace {

using namespace te::attn::nvfp4;
using Traits = cute::MMA_Traits<cute::SM120::BLOCKSCALED::SM120_16x8x64_TN_VS<
    cutlass::float_e2m1_t, cutlass::float_e2m1_t, float, cutlass::float_ue4m3_t, 16>>;

struct Place {
  int line, depth;
};

// The code that ldmatrix brings to nibble e of register r: it is word lane % 4 of the 16 bytes
// whose address lane 8r + lane / 4 gave.
Place loaded(LanePlace (*place_of)(int), int lane, int r, int e) {
  const LanePlace given = place_of(8 * r + lane / 4);
  return {given.line, 32 * given.half + 8 * (lane % 4) + e};
}

TEST(Nvfp4Layout, CodesAreWhereCuteHasThem) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 32; ++i) {
      const Place a = loaded(left_place, lane, i / 8, i % 8);
      ASSERT_EQ(Traits::ALayout{}(lane, i), a.line + 16 * a.depth);
      // Registers 2 and 3 feed a second instruction, for the next eight lines.
      const Place b = loaded(right_place, lane, i / 8, i % 8);
      ASSERT_EQ(Traits::BLayout{}(lane, i % 16), b.line - i / 16 * 8 + 8 * b.depth);
    }
  }
}

TEST(Nvfp4Layout, ScalesAreWhereCuteHasThem) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int depth = 0; depth < kDepth; ++depth) {
      ASSERT_EQ(Traits::SFALayout{}(lane, depth), left_place(lane).scale_line + 16 * depth);
      ASSERT_EQ(Traits::SFBLayout{}(lane, depth), right_place(lane).scale_line + 8 * depth);
    }
  }
}

// Register r of P takes, in order, the lane's eight scores of row r % 2 among 32 keys.
TEST(Nvfp4Layout, ALanesScoresAreItsWeightsForTheInterleavedValues) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int r = 0; r < 4; ++r) {
      for (int e = 0; e < 8; ++e) {
        const int score = Traits::CLayout{}(lane, r % 2 * 2 + e % 2);
        const int weight = Traits::ALayout{}(lane, 8 * r + e);
        ASSERT_EQ(score % 16, weight % 16);
        ASSERT_EQ(r / 2 * 32 + e / 2 * 8 + score / 16, interleaved_token(weight / 16));
      }
    }
  }
}

}  // namespace
