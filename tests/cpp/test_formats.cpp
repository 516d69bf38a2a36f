// The element formats, held against their definitions.
#include <gtest/gtest.h>

#include <limits>

#include "formats/e2m1.h"
#include "formats/e8m0.h"
#include "formats/fp8.h"
#include "formats/hadamard.h"
#include "formats/philox.h"

namespace te {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Each code is its own nearest, and each midpoint splits its neighbours and goes to the even one.
template <class Encode, class Decode>
void check_nearest_even(uint32_t last, uint32_t sign, Encode encode, Decode decode) {
  for (uint32_t code = 0; code < last; ++code) {
    const float middle = decode(code) / 2 + decode(code + 1) / 2;
    ASSERT_EQ(encode(decode(code)), code);
    ASSERT_EQ(encode(-decode(code)), code | sign);
    ASSERT_EQ(encode(std::nextafter(middle, 0.f)), code);
    ASSERT_EQ(encode(middle), code + code % 2);
    ASSERT_EQ(encode(std::nextafter(middle, kInfinity)), code + 1);
  }
}

template <class E>
void check_fp8(uint32_t largest) {
  const auto encode = [](float value) -> uint32_t { return encode_fp8<E>(value); };
  const auto decode = [](uint32_t code) { return widen(E{static_cast<uint8_t>(code)}); };
  EXPECT_EQ(decode(largest), E::kMax);
  EXPECT_EQ(decode(1), std::ldexp(1.f, 1 - E::kBias - E::kMantissaBits));
  check_nearest_even(largest, 0x80, encode, decode);
  EXPECT_EQ(encode(-kInfinity), largest | 0x80);
  EXPECT_EQ(encode(-NAN), 0x7Fu);
  EXPECT_TRUE(std::isnan(decode(0x7F)));
}

TEST(Formats, E4M3) { check_fp8<E4M3>(0x7E); }
TEST(Formats, E5M2) { check_fp8<E5M2>(0x7B); }

TEST(Formats, E2M1) {
  const auto encode = [](float value) {
    const float values[8] = {0, 0, 0, 0, 0, value};
    return encode_e2m1(values) >> 20;
  };
  const float grid[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  check_nearest_even(7, 8, encode, [&](uint32_t code) { return grid[code]; });
  EXPECT_EQ(encode(-kInfinity), 15u);
  EXPECT_EQ(encode(-NAN), 7u);
}

TEST(Formats, StochasticE2M1IsUnbiasedOverItsByte) {
  for (const float value : {0.f, 0.125f, 0.75f, -2.25f, 3.5f, 4.5f, 6.f}) {
    float sum = 0;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      const float values[8] = {value};
      const uint32_t random[2] = {byte};
      float rounded;
      decode_e2m1<1>(encode_e2m1_stochastic(values, random), &rounded);
      sum += rounded;
    }
    EXPECT_EQ(sum / 256, value);
  }
}

template <class T>
void check_16_bits(uint32_t largest) {
  const auto encode = [](float value) -> uint32_t { return narrow<T>(value).bits; };
  const auto decode = [](uint32_t code) { return widen(T{static_cast<uint16_t>(code)}); };
  check_nearest_even(largest, 0x8000, encode, decode);
  EXPECT_EQ(decode(encode(kFloatMax)), kInfinity);
  EXPECT_TRUE(std::isnan(decode(encode(NAN))));
}

TEST(Formats, F16) { check_16_bits<F16>(0x7BFF); }
TEST(Formats, BF16) { check_16_bits<BF16>(0x7F7F); }

TEST(Formats, E8M0RoundsUp) {
  for (int code = 0; code < 254; ++code) {
    const float value = std::ldexp(1.f, code - 127);
    EXPECT_EQ(decode_e8m0(code), value);
    EXPECT_EQ(invert_e8m0(code) * value, 1.f);
    EXPECT_EQ(encode_e8m0_up(value), code);
    EXPECT_EQ(encode_e8m0_up(std::nextafter(value, kInfinity)), code + 1);
  }
  EXPECT_EQ(encode_e8m0_up(0.f), 0);
  EXPECT_EQ(encode_e8m0_up(kInfinity), 254);
}

TEST(Formats, HadamardIsUndone) {
  float values[16];
  for (int i = 0; i < 16; ++i) values[i] = i;
  hadamard_unrounded(values);
  EXPECT_EQ(values[0], -14.5f);  // the signed sum over four
  inverse_hadamard(values);
  for (int i = 0; i < 16; ++i) EXPECT_EQ(values[i], i);
}

TEST(Formats, PhiloxGivesThePublishedAnswer) {
  const auto words = philox(0x299F31D0A4093822, {{0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344}});
  EXPECT_EQ(words.at[0], 0xD16CFE09);
  EXPECT_EQ(words.at[3], 0x24126EA1u);
}

}  // namespace
}  // namespace te
