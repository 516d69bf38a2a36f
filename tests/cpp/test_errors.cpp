// A wrong call gets a status and a message that names the argument.
#include "tensors.h"

extern "C" int encode_from_c(float value);

namespace {

class Errors : public testing::Test {
 protected:
  static void expect(NVTEStatus status, const std::string& words,
                     NVTEStatus kind = kNVTEInvalidArgument) {
    EXPECT_EQ(status, kind) << words;
    EXPECT_NE(std::string(nvte_last_error()).find(words), std::string::npos) << nvte_last_error();
  }

  template <class Change>
  NVTEStatus quantize(Change change) const {
    NVTETensor input = wide.tensor, output = narrow.tensor;
    NVTEQuantizationConfig config{};
    change(input, output, config);
    return nvte_quantize_v2(&input, &output, &config, nullptr);
  }

  template <class Change>
  NVTEStatus multiply(Change change) const {
    NVTETensor a = narrow.tensor, b = narrow.tensor, d = wide.tensor;
    NVTEWorkspace workspace{scratch.data(), 64 << 20};
    change(a, b, d, workspace);
    return nvte_cublas_gemm_v2(0, 0, nullptr, &a, &b, nullptr, nullptr, &d, workspace, nullptr,
                               nullptr);
  }

  const Wide wide{kNVTEHost, gaussian(32 * 32, 0), 32, 32};
  const Narrow narrow{kNVTEHost, {kNVTEMXFP8, kNVTEFloat8E4M3, kNVTELayoutPlain}, 32, 32};
  const Buffer scratch{kNVTEHost, 256};  // no product gets far enough to use it
};

#define QUANTIZE(change) quantize([](auto& input, auto& output, auto& config) { change; })
#define MULTIPLY(change) multiply([](auto& a, auto& b, auto& d, auto& workspace) { change; })

TEST_F(Errors, Quantize) {
  EXPECT_OK(QUANTIZE());
  expect(QUANTIZE(input.dtype = kNVTEInt32), "input has dtype int32");
  expect(QUANTIZE(input.rows = -1), "input is [-1, 32]");
  expect(QUANTIZE(input.rows = input.cols = 1 << 21), "at most 2^40");
  expect(QUANTIZE(input.row_stride = -32), "negative stride");
  expect(QUANTIZE(input.rowwise.data = nullptr), "input.rowwise.data is NULL");
  expect(QUANTIZE(output.cols = 64), "output is [32, 64]; expected [32, 32]");
  expect(QUANTIZE(output.dtype = kNVTEFloat4E2M1), "no elements of dtype E2M1");
  expect(QUANTIZE(output.device = 0), "output is on device 0");
  expect(QUANTIZE(output.columnwise.scales = nullptr), "output.columnwise.scales is NULL");
  expect(QUANTIZE(output.rowwise = output.columnwise = {}), "neither");
  expect(QUANTIZE(output.hadamard = 1), "only NVFP4");
  expect(QUANTIZE(config.block_length = 16; config.scale_dtype = kNVTEFloat8E8M0),
         "no format has block_length 16 with scale_dtype E8M0");
  expect(QUANTIZE(config.block_length = 16; config.scale_dtype = kNVTEFloat8E4M3),
         "output is MXFP8");
  EXPECT_NE(QUANTIZE(input.device = output.device = 99), kNVTESuccess);
}

TEST_F(Errors, Gemm) {
  expect(MULTIPLY(a.columnwise = {}), "layout NN needs the columnwise copy of A");
  expect(MULTIPLY(b.cols = 16), "differ along the summed axis");
  expect(MULTIPLY(b = d), "A is MXFP8 but B is high precision");
  expect(MULTIPLY(d.rows = 8), "D is [8, 32]");
  expect(MULTIPLY(d.row_stride = 8), "must not overlap");
  expect(MULTIPLY(workspace.bytes = 256), "workspace has 256 bytes");
  expect(MULTIPLY(workspace.data = static_cast<char*>(workspace.data) + 16), "256-byte aligned");
  expect(MULTIPLY(), "nvte_decode", kNVTENotSupported);
}

TEST_F(Errors, NullPointers) {
  expect(nvte_quantize(nullptr, &narrow.tensor, nullptr), "input is NULL");
  expect(nvte_dequantize(&narrow.tensor, nullptr, nullptr), "output is NULL");
  expect(nvte_decode(nullptr, 0, nullptr, nullptr), "input is NULL");
  expect(nvte_swizzle_scaling_factors(nullptr, nullptr, nullptr), "input is NULL");
  expect(nvte_hadamard_transform(&wide.tensor, nullptr, nullptr), "output is NULL");
  expect(nvte_get_copy_sizes(&narrow.tensor, 0, nullptr), "sizes is NULL");
  expect(nvte_set_tensor_param(nullptr, kNVTEAmax, nullptr), "tensor is NULL");
  expect(nvte_is_mxfp8_supported(kNVTEHost, nullptr), "supported is NULL");
  expect(nvte_cublas_gemm_workspace_size(1, 0, 0, 0, 0, 0, 0, 0), "is NULL");
}

TEST(CCaller, CastsThroughAHandle) { EXPECT_EQ(encode_from_c(-1.f), 0xB8); }

}  // namespace
