// The block-scaled instruction on SM120, or its twin elsewhere, fed as the attention kernel feeds
// it. test_nvfp4_layout.cpp holds that feeding against NVIDIA's description.
#include <array>

#include "attention_support.h"
#include "fused_attn/nvfp4/mma.cuh"

namespace {

using namespace te::attn;
using namespace te::attn::nvfp4;

constexpr uint32_t kNanScales = 0x7F7F7F7Fu;

// product[64, 64] = 1 + panels[0] panels[1]^T, in one warp.
__global__ void multiply_panels(const Panel* panels, float* product) {
  __shared__ Panel shared[2];
  const int lane = lane_index();
  if (lane < 2) shared[lane] = panels[lane];
  __syncwarp();
  const LanePlace left = left_place(lane), right = right_place(lane);
  for (int row = 0; row < 64; row += 16) {
    const Matrices a = load_codes(shared[0], row, left);
    const uint32_t a_scales = lane % 4 < 2 ? load_scales(shared[0], row, left) : kNanScales;
    for (int col = 0; col < 64; col += 16) {
      const Matrices b = load_codes(shared[1], col, right);
      Accumulator<16, 16> sums;
      sums.for_each([](float& sum, int, int) { sum = 1; });
      for (int n = 0; n < 2; ++n) {
        const uint32_t b_scales =
            lane % 4 == 0 ? load_scales(shared[1], col + 8 * n, right) : kNanScales;
        te::ptx::mma_nvfp4(sums.blocks[0][n], a, b.r[2 * n], b.r[2 * n + 1], a_scales, b_scales);
      }
      sums.for_each([&](float sum, int i, int j) {
        product[(row + sums.row(i)) * 64 + col + sums.col(j)] = sum;
      });
    }
  }
}

double value_at(const Panel& panel, int line, int depth) {
  constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const uint32_t code = panel.codes[depth / 32][line][depth % 32 / 8] >> 4 * (depth % 8);
  const int exponent = panel.scales[line][depth / 16] / 8;
  const int mantissa = panel.scales[line][depth / 16] % 8;
  const double scale =
      exponent ? std::ldexp(8 + mantissa, exponent - 10) : std::ldexp(mantissa, -9);
  return (code & 8 ? -scale : scale) * kMagnitudes[code & 7];
}

class Nvfp4InstructionOnGpu : public testing::Test {
 protected:
  void SetUp() override {
    cudaFuncAttributes attributes;
    const cudaError_t status = cudaFuncGetAttributes(&attributes, multiply_panels);
    cudaGetLastError();
    require_family(Family::kNvfp4, status == cudaSuccess ? nullptr : cudaGetErrorString(status));
  }
};

// A panel's scales come from 16 neighbouring codes, so every sum fits FP32's 24 bits.
TEST_F(Nvfp4InstructionOnGpu, TheGpuGivesTheDenseProductAndSkipsTheOtherLanes) {
  std::mt19937 draw(0);
  // Around 1, then the subnormal scales with the largest, either way round.
  for (const auto& lowest : {std::array{0x30, 0x38}, {0x00, 0x6F}, {0x6F, 0x00}}) {
    std::vector<Panel> panels(2);
    for (int side = 0; side < 2; ++side) {
      for (int i = 0; i < 512; ++i) panels[side].codes[i / 256][i / 4 % 64][i % 4] = draw();
      for (int i = 0; i < 256; ++i) panels[side].scales[i / 4][i % 4] = lowest[side] + draw() % 16;
    }
    const Buffer inputs(0, panels), product(0, 64 * 64 * sizeof(float));
    multiply_panels<<<1, 32>>>(static_cast<Panel*>(inputs.data()),
                               static_cast<float*>(product.data()));
    const std::vector<float> got = product.read<float>();
    for (int i = 0; i < 64 * 64; ++i) {
      double expected = 1;
      for (int depth = 0; depth < kDepth; ++depth) {
        expected += value_at(panels[0], i / 64, depth) * value_at(panels[1], i % 64, depth);
      }
      ASSERT_EQ(got[i], expected) << "row " << i / 64 << ", column " << i % 64;
    }
  }
}

}  // namespace
