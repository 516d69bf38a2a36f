// Tests of the mock itself: it must multiply correctly and must notice a caller's mistakes.
//
// Inputs come from short tables of codes whose values are written out, so expectations owe nothing
// to the mock's decoders, and every sum is exact in FP32.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "cublaslt_mock/api.h"

namespace lt_mock {
namespace {

constexpr size_t kVersion = 130100;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Code {
  uint32_t bits;
  double value;
};

std::vector<Code> element_codes(DataType type) {
  switch (type) {
    case kE2M1:
      return {{0, 0}, {1, 0.5}, {2, 1}, {3, 1.5}, {4, 2}, {13, -3}, {14, -4}, {7, 6}};
    case kE4M3:
      return {{0x00, 0}, {0x38, 1}, {0xBC, -1.5}, {0x45, 3.25}, {0xB0, -0.5}};
    case kE5M2:
      return {{0x00, 0}, {0x3C, 1}, {0xBE, -1.5}, {0x43, 3.5}, {0xB8, -0.5}};
    case kBf16:
      return {{0x3F80, 1}, {0xBFC0, -1.5}, {0x4050, 3.25}};
    case kFp16:
      return {{0x3C00, 1}, {0xBE00, -1.5}, {0x4280, 3.25}};
    default:
      return {{0x3F800000, 1}, {0xBFC00000, -1.5}, {0x40500000, 3.25}};
  }
}

std::vector<Code> scale_codes(ScaleMode mode) {
  if (mode == kVec32Ue8m0) return {{126, 0.5}, {127, 1}, {128, 2}};
  if (mode == kVec16Ue4m3) return {{0x30, 0.5}, {0x3C, 1.5}, {0xC0, 2}};  // Bit 7 is ignored.
  return {{0x3F000000, 0.5}, {0x3FC00000, 1.5}, {0x40000000, 2}};
}

int width(DataType type) {
  return type == kE2M1 ? 4 : type == kE4M3 || type == kE5M2 ? 8 : type == kFp32 ? 32 : 16;
}

// Zeroed memory that starts `offset` bytes after a multiple of 256.
class Buffer {
 public:
  explicit Buffer(size_t bytes = 0, size_t offset = 0)
      : lines_((bytes + offset) / 256 + 1), offset_(offset) {}

  uint8_t* data() { return reinterpret_cast<uint8_t*>(lines_.data()) + offset_; }

  template <typename T>
  void put(int64_t index, T value) {
    std::memcpy(data() + index * sizeof(T), &value, sizeof(T));
  }

  template <typename T>
  T get(int64_t index) {
    T value;
    std::memcpy(&value, data() + index * sizeof(T), sizeof(T));
    return value;
  }

  void put_code(int64_t index, int bits, uint32_t code) {
    if (bits == 4) {
      data()[index / 2] |= static_cast<uint8_t>(code << (index % 2 * 4));
    } else {
      std::memcpy(data() + index * bits / 8, &code, bits / 8);
    }
  }

 private:
  struct alignas(256) Line {
    uint8_t bytes[256];
  };
  std::vector<Line> lines_;
  size_t offset_;
};

struct Spec {
  DataType a_type;
  DataType b_type;
  ScaleMode mode;
  int64_t m = 136, n = 131, k = 160;  // Several scale tiles each way, the last ones partial.
  Operation trans_a = kOpT, trans_b = kOpN;
  bool swizzle = true;
};

constexpr Spec kMxfp8{kE4M3, kE4M3, kVec32Ue8m0};
constexpr Spec kNvfp4{kE2M1, kE2M1, kVec16Ue4m3};
constexpr Spec kFp8{kE4M3, kE5M2, kScalar};
constexpr Spec kOuterFp8{kE5M2, kE4M3, kOuterVec};
constexpr Spec kPlainBf16{kBf16, kBf16, kScalar};

Spec sized(Spec spec, int64_t m, int64_t n, int64_t k) {
  spec.m = m;
  spec.n = n;
  spec.k = k;
  return spec;
}

Spec transposed(Spec spec, Operation trans_a, Operation trans_b) {
  spec.trans_a = trans_a;
  spec.trans_b = trans_b;
  return spec;
}

struct Matrix {
  DataType type;
  int64_t rows, cols, ld;
  Buffer data;
  Buffer scales;
  ScaleMode mode = kScalar;
  bool has_scales = false;
  std::vector<double> values;  // [outer, k], scales applied

  Matrix(DataType type, int64_t rows, int64_t cols)
      : type(type), rows(rows), cols(cols), ld(rows + 32), data(ld * cols * 4) {}
};

void add_scales(Matrix& x, const Spec& spec, int64_t outer, std::mt19937& random) {
  const std::vector<Code> codes = scale_codes(spec.mode);
  const int64_t block = spec.mode == kVec32Ue8m0 ? 32 : spec.mode == kVec16Ue4m3 ? 16 : 0;
  const int64_t span = block ? block : spec.k;
  const int64_t tiles = ((spec.k + span - 1) / span + 3) / 4;
  x.scales = Buffer(512 * tiles * ((outer + 127) / 128));
  x.mode = spec.mode;
  x.has_scales = true;
  const Code shared = codes[random() % codes.size()];
  for (int64_t r = 0; r < outer; ++r) {
    for (int64_t c = 0; c < spec.k / span; ++c) {
      const Code code = spec.mode == kScalar ? shared : codes[random() % codes.size()];
      if (block) {
        const int64_t swizzled =
            512 * (r / 128 * tiles + c / 4) + 16 * (r % 32) + 4 * (r / 32 % 4) + c % 4;
        x.scales.put_code(spec.swizzle ? swizzled : r * tiles * 4 + c, 8, code.bits);
      } else {
        x.scales.put_code(spec.mode == kOuterVec ? r : 0, 32, code.bits);
      }
      for (int64_t p = 0; p < span; ++p) x.values[r * spec.k + c * span + p] *= code.value;
    }
  }
}

Matrix make_operand(const Spec& spec, DataType type, int64_t outer, bool k_contiguous, int seed) {
  std::mt19937 random(seed);
  const std::vector<Code> codes = element_codes(type);
  Matrix x = k_contiguous ? Matrix(type, spec.k, outer) : Matrix(type, outer, spec.k);
  for (int64_t r = 0; r < outer; ++r) {
    for (int64_t p = 0; p < spec.k; ++p) {
      const Code code = codes[random() % codes.size()];
      x.data.put_code(k_contiguous ? r * x.ld + p : p * x.ld + r, width(type), code.bits);
      x.values.push_back(code.value);
    }
  }
  if (width(type) <= 8) add_scales(x, spec, outer, random);
  return x;
}

// A correct call, with members that a test may spoil before running it.
struct Call {
  Spec spec;
  Matrix a, b, c, d;
  float alpha = 1, beta = 0;
  bool in_place = false;
  Buffer workspace{1024};
  size_t workspace_size = 1024;
  Handle handle = nullptr;
  DescHandle desc = nullptr;
  PreferenceHandle preference = nullptr;
  HeuristicResult result{};
  int count = -1;

  explicit Call(const Spec& s, DataType out = kFp32)
      : spec(s),
        a(make_operand(s, s.a_type, s.m, s.trans_a == kOpT, 1)),
        b(make_operand(s, s.b_type, s.n, s.trans_b == kOpN, 2)),
        c(out, s.m, s.n),
        d(out, s.m, s.n) {
    EXPECT_EQ(cublasLtCreate(&handle), kSuccess);
    EXPECT_EQ(cublasLtMatmulDescCreate(&desc, kCompute32F, kFp32), kSuccess);
    EXPECT_EQ(cublasLtMatmulPreferenceCreate(&preference), kSuccess);
    set(kDescTransA, s.trans_a);
    set(kDescTransB, s.trans_b);
    prefer(kPrefMaxWorkspaceBytes, uint64_t{workspace_size});
    prefer(kPrefReductionSchemeMask, uint32_t{2});
  }
  Call(const Call&) = delete;
  ~Call() {
    EXPECT_EQ(cublasLtMatmulPreferenceDestroy(preference), kSuccess);
    EXPECT_EQ(cublasLtMatmulDescDestroy(desc), kSuccess);
    EXPECT_EQ(cublasLtDestroy(handle), kSuccess);
  }

  template <typename T>
  void set(DescAttribute attribute, T value) {
    EXPECT_EQ(cublasLtMatmulDescSetAttribute(desc, attribute, &value, sizeof(T)), kSuccess);
  }

  template <typename T>
  void prefer(PreferenceAttribute attribute, T value) {
    EXPECT_EQ(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(T)),
              kSuccess);
  }

  void set_bias(Buffer& bias) {
    set(kDescEpilogue, kEpilogueBias);
    set(kDescBiasPointer, bias.data());
  }

  // Describes the matrices as they are now, and passes their layouts to `body`.
  template <typename Body>
  Status described(Body body) {
    set(kDescAScaleMode, a.mode);
    set(kDescBScaleMode, b.mode);
    set(kDescAScalePointer, a.has_scales ? a.scales.data() : nullptr);
    set(kDescBScalePointer, b.has_scales ? b.scales.data() : nullptr);
    std::vector<LayoutHandle> layouts;
    for (const Matrix* x : {&a, &b, &c, &d}) {
      EXPECT_EQ(
          cublasLtMatrixLayoutCreate(&layouts.emplace_back(), x->type, x->rows, x->cols, x->ld),
          kSuccess);
    }
    const Status status = body(layouts);
    for (LayoutHandle layout : layouts) EXPECT_EQ(cublasLtMatrixLayoutDestroy(layout), kSuccess);
    return status;
  }

  Status heuristic() {
    return described([&](const auto& l) {
      return cublasLtMatmulAlgoGetHeuristic(handle, desc, l[0], l[1], l[2], l[3], preference, 1,
                                            &result, &count);
    });
  }

  Status matmul(const Algo* algo) {
    return described([&](const auto& l) {
      return cublasLtMatmul(handle, desc, &alpha, a.data.data(), l[0], b.data.data(), l[1], &beta,
                            (in_place ? d : c).data.data(), l[2], d.data.data(), l[3], algo,
                            workspace.data(), workspace_size, nullptr);
    });
  }

  Status run() {
    const Status status = heuristic();
    return status == kSuccess ? matmul(&result.algo) : status;
  }

  float output(int64_t i, int64_t j) { return d.data.get<float>(j * d.ld + i); }

  double product(int64_t i, int64_t j) const {
    double sum = 0;
    for (int64_t p = 0; p < spec.k; ++p) sum += a.values[i * spec.k + p] * b.values[j * spec.k + p];
    return sum;
  }

  double wrong_fraction() {
    double wrong = 0;
    for (int64_t j = 0; j < spec.n; ++j) {
      for (int64_t i = 0; i < spec.m; ++i) wrong += output(i, j) != product(i, j);
    }
    return wrong / static_cast<double>(spec.m * spec.n);
  }
};

// Checking the reason keeps a test from passing on some other refusal.
testing::AssertionResult refused(Status status, const std::string& reason) {
  const std::string actual = mock_last_refusal();
  if (status != kSuccess && actual.find(reason) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << status << ", last refusal: " << actual;
}

void expect_exact(const Spec& spec) {
  Call call(spec);
  ASSERT_EQ(call.run(), kSuccess) << mock_last_refusal();
  EXPECT_EQ(call.wrong_fraction(), 0);
}

void expect_refused_by_both(
    Call&& call, const std::string& reason,
    const std::function<void(Call&)>& spoil = [](Call&) {}) {
  spoil(call);
  EXPECT_TRUE(refused(call.heuristic(), reason)) << "wanted: " << reason;
  EXPECT_TRUE(refused(call.matmul(nullptr), reason)) << "wanted: " << reason;
}

class CublasLtMock : public testing::Test {
  void SetUp() override { mock_reset(120, kVersion); }
};

TEST_F(CublasLtMock, MultipliesMxfp8) { expect_exact(kMxfp8); }

TEST_F(CublasLtMock, MultipliesNvfp4) { expect_exact(kNvfp4); }

TEST_F(CublasLtMock, MultipliesPerTensorFp8) { expect_exact(kFp8); }

TEST_F(CublasLtMock, MultipliesOuterVectorFp8OnHopper) {
  mock_reset(90, kVersion);
  expect_exact(kOuterFp8);
}

TEST_F(CublasLtMock, MultipliesWideTypesInEveryLayoutAtAnySize) {
  for (DataType type : {kBf16, kFp16, kFp32}) {
    for (Operation trans_a : {kOpN, kOpT}) {
      for (Operation trans_b : {kOpN, kOpT}) {
        expect_exact({type, type, kScalar, 7, 5, 13, trans_a, trans_b});
      }
    }
  }
}

TEST_F(CublasLtMock, MultipliesMxfp8InEveryLayoutOnSm100) {
  mock_reset(100, kVersion);
  for (Operation trans_a : {kOpN, kOpT}) {
    for (Operation trans_b : {kOpN, kOpT}) {
      expect_exact(transposed(sized(kMxfp8, 144, 48, 160), trans_a, trans_b));
    }
  }
}

TEST_F(CublasLtMock, DecodesExtremeFp8CodesWithScaleOneByDefault) {
  const auto decoded = [](DataType type, uint8_t code) {
    Call call(Spec{type, kE4M3, kScalar, 4, 1, 16});
    call.a = Matrix(type, 16, 4);
    call.b = Matrix(kE4M3, 16, 1);
    call.a.data.put(0, code);
    call.b.data.put(0, uint8_t{0x38});
    EXPECT_EQ(call.run(), kSuccess);
    return call.output(0, 0);
  };
  EXPECT_EQ(decoded(kE4M3, 0x01), 0x1p-9);
  EXPECT_EQ(decoded(kE4M3, 0xFE), -448);
  EXPECT_TRUE(std::isnan(decoded(kE4M3, 0xFF)));
  EXPECT_EQ(decoded(kE5M2, 0x01), 0x1p-16);
  EXPECT_EQ(decoded(kE5M2, 0x7B), 57344);
  EXPECT_TRUE(std::isinf(decoded(kE5M2, 0x7C)));
  EXPECT_TRUE(std::isnan(decoded(kE5M2, 0x7D)));
}

TEST_F(CublasLtMock, NanScalesSpoilTheirRowOnly) {
  for (const auto& [spec, code] : {std::pair{kMxfp8, 255}, std::pair{kNvfp4, 0x7F}}) {
    Call call(spec);
    call.a.scales.put_code(0, 8, code);
    ASSERT_EQ(call.run(), kSuccess);
    EXPECT_TRUE(std::isnan(call.output(0, 5)));
    EXPECT_EQ(call.output(1, 5), call.product(1, 5));
  }
}

TEST_F(CublasLtMock, RoundsOutputToNearestEven) {
  const auto rounded = [](DataType type, float value) {
    Call call(Spec{type, type, kScalar, 1, 1, 1}, type);
    for (Matrix* x : {&call.a, &call.b}) x->data.put_code(0, 16, element_codes(type)[0].bits);
    call.alpha = value;
    EXPECT_EQ(call.run(), kSuccess);
    return call.d.data.get<uint16_t>(0);
  };
  EXPECT_EQ(rounded(kBf16, 257), 0x4380);
  EXPECT_EQ(rounded(kBf16, -259), 0xC382);
  EXPECT_EQ(rounded(kFp16, 2049), 0x6800);
  EXPECT_EQ(rounded(kFp16, 65519), 0x7BFF);
  EXPECT_EQ(rounded(kFp16, 65520), 0x7C00);
  EXPECT_EQ(rounded(kFp16, 0x1p-25f), 0);
  EXPECT_EQ(rounded(kFp16, 0x3p-25f), 2);
}

TEST_F(CublasLtMock, AppliesAlphaBetaAndABf16BiasInPlace) {
  Call call(kMxfp8);
  Buffer bias(2 * call.spec.m);
  bias.put(3, uint16_t{0x4050});
  call.set_bias(bias);
  call.set(kDescPointerMode, kDevicePointers);
  call.alpha = 0.5;
  call.beta = 2;
  call.in_place = true;
  call.d.data.put(7 * call.d.ld + 3, 10.0f);
  ASSERT_EQ(call.run(), kSuccess);
  EXPECT_EQ(call.output(3, 7), 0.5 * call.product(3, 7) + 20 + 3.25);
  EXPECT_EQ(call.output(7, 3), 0.5 * call.product(7, 3));
}

TEST_F(CublasLtMock, IgnoresCWhenBetaIsZero) {
  Call call(kPlainBf16);
  call.c.data.put(0, kNan);
  ASSERT_EQ(call.run(), kSuccess);
  EXPECT_EQ(call.wrong_fraction(), 0);
}

TEST_F(CublasLtMock, ExposesUnswizzledScales) {
  for (Spec spec : {kMxfp8, kNvfp4}) {
    spec.swizzle = false;
    EXPECT_TRUE(refused(Call(spec).run(), "scale padding"));
    Call whole_tiles(sized(spec, 128, 128, 128));
    ASSERT_EQ(whole_tiles.run(), kSuccess);
    EXPECT_GT(whole_tiles.wrong_fraction(), 0.9);
  }
}

TEST_F(CublasLtMock, ExposesSwappedOperands) {
  expect_refused_by_both(Call(kMxfp8), "shapes disagree", [](Call& c) { std::swap(c.a, c.b); });
  for (Buffer Matrix::* part : {&Matrix::data, &Matrix::scales}) {
    Call square(sized(kMxfp8, 64, 64, 64));
    std::swap(square.a.*part, square.b.*part);
    ASSERT_EQ(square.run(), kSuccess);
    EXPECT_GT(square.wrong_fraction(), 0.5);
  }
}

TEST_F(CublasLtMock, ExposesAWrongScaleMode) {
  const auto use = [](ScaleMode mode) { return [=](Call& c) { c.a.mode = c.b.mode = mode; }; };
  expect_refused_by_both(Call(kMxfp8), "does not go with E4M3", use(kVec16Ue4m3));
  expect_refused_by_both(Call(kNvfp4), "does not go with E2M1", use(kVec32Ue8m0));
  expect_refused_by_both(Call(kNvfp4), "does not go with E2M1", use(kScalar));
  expect_refused_by_both(Call(kFp8), "not modelled", use(static_cast<ScaleMode>(99)));
  expect_refused_by_both(Call(kMxfp8), "modes differ", [](Call& c) { c.b.mode = kScalar; });
  Call forgotten(kMxfp8);
  use(kScalar)(forgotten);
  ASSERT_EQ(forgotten.run(), kSuccess);
  EXPECT_GT(forgotten.wrong_fraction(), 0.9);
}

TEST_F(CublasLtMock, RefusesMisalignedSizes) {
  expect_refused_by_both(Call(sized(kMxfp8, 8, 3, 48)), "k = 48");
  expect_refused_by_both(Call(sized(kNvfp4, 8, 3, 48)), "k = 48");
  expect_refused_by_both(Call(sized(kFp8, 8, 3, 24)), "extent 24 of A");
  expect_refused_by_both(Call(sized(kFp8, 6, 3, 48)), "multiple of 4");
  expect_refused_by_both(Call(sized(kFp8, 4, 3, 48), kBf16), "multiple of 8");
  expect_refused_by_both(Call(kNvfp4), "dimension 176 of B", [](Call& c) { c.b.ld -= 16; });
  expect_refused_by_both(Call(kNvfp4), "below its 160 rows", [](Call& c) { c.a.ld /= 2; });
  expect_exact(sized(kFp8, 4, 3, 48));
}

TEST_F(CublasLtMock, RefusesNonTnOutsideSm100Fp8) {
  for (const auto& [sm, spec] : {std::pair{120, kMxfp8},
                                 {121, kMxfp8},
                                 {120, kFp8},
                                 {120, kNvfp4},
                                 {100, kNvfp4},
                                 {90, kFp8},
                                 {89, kFp8}}) {
    mock_reset(sm, kVersion);
    const Spec cube = sized(spec, 32, 32, 32);
    expect_refused_by_both(Call(transposed(cube, kOpN, kOpN)), "TN, not NN");
    expect_refused_by_both(Call(transposed(cube, kOpN, kOpT)), "TN, not NT");
    expect_refused_by_both(Call(transposed(cube, kOpT, kOpT)), "TN, not TT");
    expect_exact(cube);
  }
}

TEST_F(CublasLtMock, RefusesModesTheGpuLacks) {
  for (const auto& [sm, spec] :
       {std::pair{80, kFp8}, {90, kMxfp8}, {90, kNvfp4}, {89, kOuterFp8}, {120, kOuterFp8}}) {
    mock_reset(sm, kVersion);
    expect_refused_by_both(Call(spec), "has no 8- or 4-bit kernel");
  }
}

TEST_F(CublasLtMock, RefusesModesTheLibraryIsTooOldFor) {
  mock_reset(120, 120803);
  EXPECT_EQ(cublasLtGetVersion(), 120803u);
  expect_refused_by_both(Call(kMxfp8), "needs cuBLAS version 120804");
  mock_reset(120, 120804);
  expect_exact(kMxfp8);
  mock_reset(90, 120804);
  expect_refused_by_both(Call(kOuterFp8), "needs cuBLAS version 120900");
  mock_reset(90, 120604);
  Call call(kFp8);
  EXPECT_TRUE(refused(cublasLtMatmulDescSetAttribute(call.desc, kDescAScaleMode, &call.a.mode, 4),
                      "unknown to cuBLAS version"));
}

TEST_F(CublasLtMock, RefusesTypesThatDoNotGoTogether) {
  expect_refused_by_both(Call(Spec{kE5M2, kE5M2, kScalar}), "E5M2 by E5M2");
  expect_refused_by_both(Call(Spec{kE4M3, kE2M1, kVec32Ue8m0}), "E4M3 by E2M1");
  expect_refused_by_both(Call(kPlainBf16, kFp16), "cannot write FP16");
  expect_refused_by_both(Call(kFp8), "C is BF16", [](Call& c) { c.c.type = kBf16; });
  expect_refused_by_both(Call(kFp8), "compute type", [](Call& c) { c.set(kDescComputeType, 64); });
  expect_refused_by_both(Call(kFp8), "scale type", [](Call& c) { c.set(kDescScaleType, kBf16); });
  Buffer bias(1024);
  expect_refused_by_both(Call(kFp8), "bias must be BF16", [&](Call& c) {
    c.set_bias(bias);
    c.set(kDescBiasDataType, kFp32);
  });
}

TEST_F(CublasLtMock, RefusesMissingMisplacedAndMisalignedScalePointers) {
  expect_refused_by_both(Call(kMxfp8), "must be set", [](Call& c) { c.b.has_scales = false; });
  expect_refused_by_both(Call(kPlainBf16), "wide tensor", [](Call& c) { c.a.has_scales = true; });
  expect_refused_by_both(Call(kFp8), "wide C or D",
                         [](Call& c) { c.set(kDescDScalePointer, &c.alpha); });
  for (const Spec& spec : {kMxfp8, kFp8}) {
    expect_refused_by_both(Call(spec), "aligned to 16",
                           [](Call& c) { c.a.scales = Buffer(2048, 4); });
  }
}

TEST_F(CublasLtMock, HoldsPointersToTheAlignmentClaimed) {
  Call call(sized(kFp8, 8, 1, 32));
  call.d.data = Buffer(256, 16);
  EXPECT_TRUE(refused(call.run(), "D must be aligned to 256"));
  call.prefer(kPrefMinAlignmentD, uint32_t{8});
  EXPECT_TRUE(refused(call.run(), "preference offers 8"));
  call.prefer(kPrefMinAlignmentD, uint32_t{16});
  EXPECT_EQ(call.run(), kSuccess);

  Buffer aligned_bias(16), shifted_bias(16, 2);
  call.set_bias(aligned_bias);
  ASSERT_EQ(call.heuristic(), kSuccess);
  call.set_bias(shifted_bias);
  EXPECT_TRUE(refused(call.matmul(&call.result.algo), "bias must be aligned to 16"));
}

TEST_F(CublasLtMock, RefusesBadWorkspacesAndMismatchedInPlaceOutput) {
  Call small(kFp8), shifted(kFp8), in_place(kFp8);
  small.workspace_size = 512;
  EXPECT_TRUE(refused(small.run(), "bytes of workspace"));
  shifted.workspace = Buffer(1024, 128);
  EXPECT_TRUE(refused(shifted.run(), "workspace must be aligned"));
  in_place.in_place = true;
  in_place.c.ld -= 4;
  EXPECT_TRUE(refused(in_place.run(), "C == D"));
}

TEST_F(CublasLtMock, BindsAnAlgoToItsProblem) {
  Call first(kMxfp8), same(kMxfp8), other(sized(kMxfp8, 136, 130, 160));
  ASSERT_EQ(first.heuristic(), kSuccess);
  EXPECT_EQ(same.matmul(&first.result.algo), kSuccess);
  EXPECT_TRUE(refused(other.matmul(&first.result.algo), "another problem"));
  EXPECT_TRUE(refused(other.matmul(&other.result.algo), "did not come from the heuristic"));
}

TEST_F(CublasLtMock, ChecksAttributesAndHandles) {
  DescHandle desc = nullptr;
  ASSERT_EQ(cublasLtMatmulDescCreate(&desc, kCompute32F, kFp32), kSuccess);
  int32_t value = 1;
  size_t size = 0;
  EXPECT_TRUE(refused(cublasLtMatmulDescSetAttribute(desc, kDescFastAccum, &value, 4), "size 1"));
  EXPECT_TRUE(
      refused(cublasLtMatmulDescSetAttribute(desc, DescAttribute{99}, &value, 4), "unknown"));
  EXPECT_EQ(cublasLtMatmulDescGetAttribute(desc, kDescBiasDataType, &value, 4, nullptr), kSuccess);
  EXPECT_EQ(value, -1);
  EXPECT_EQ(cublasLtMatmulDescGetAttribute(desc, kDescBiasPointer, nullptr, 0, &size), kSuccess);
  EXPECT_EQ(size, 8u);
  EXPECT_EQ(cublasLtMatmulDescDestroy(desc), kSuccess);
  EXPECT_TRUE(refused(cublasLtMatmulDescDestroy(desc), "destroyed"));
  EXPECT_EQ(cublasLtMatmulDescDestroy(nullptr), kSuccess);
}

TEST_F(CublasLtMock, FindsNoKernelWhenToldTo) {
  Call plain(kMxfp8), biased(kMxfp8);
  Buffer bias(1024);
  biased.set_bias(bias);
  mock_refuse_bias(1);
  EXPECT_EQ(plain.heuristic(), kSuccess);
  EXPECT_EQ(biased.heuristic(), kNotSupported);
  mock_refuse_all(1);
  EXPECT_EQ(plain.heuristic(), kNotSupported);
  mock_refuse_with_zero_count(1);
  EXPECT_EQ(plain.heuristic(), kSuccess);
  EXPECT_EQ(plain.count, 0);
  mock_reset(120, kVersion);
  EXPECT_EQ(biased.heuristic(), kSuccess);
  EXPECT_EQ(biased.count, 1);
  EXPECT_STREQ(mock_last_refusal(), "");
}

TEST_F(CublasLtMock, CountsCallsFromSeveralThreads) {
  const auto repeat = [](Spec spec, int8_t fast_accum) {
    for (int i = 0; i < 50; ++i) {
      Call call(sized(spec, 8, 8, 32));
      call.set(kDescFastAccum, fast_accum);
      EXPECT_EQ(call.run(), kSuccess);
    }
  };
  std::thread threads[] = {std::thread(repeat, kMxfp8, 0), std::thread(repeat, kNvfp4, 0),
                           std::thread(repeat, kFp8, 1)};
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(mock_heuristic_calls(), 150);
  EXPECT_EQ(mock_matmul_calls(-1, -1), 150);
  EXPECT_EQ(mock_matmul_calls(kE4M3, -1), 100);
  EXPECT_EQ(mock_matmul_calls(kE4M3, kVec32Ue8m0), 50);
  EXPECT_EQ(mock_fast_accum_calls(), 50);
}

}  // namespace
}  // namespace lt_mock
