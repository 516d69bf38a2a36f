#include "formats.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "refusal.h"

namespace lt_mock {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// What the largest exponent encodes.
enum class Top { kInfinityAndNans, kLastCodeIsNan, kNumbers };

struct Format {
  DataType type;
  const char* name;
  int exponent_bits;
  int mantissa_bits;
  Top top;

  int bits() const { return 1 + exponent_bits + mantissa_bits; }
  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint32_t sign_bit() const { return 1u << (bits() - 1); }
  uint32_t hidden_bit() const { return 1u << mantissa_bits; }
  uint32_t first_top_code() const { return sign_bit() - hidden_bit(); }
};

constexpr Format kFormats[] = {
    {kFp32, "FP32", 8, 23, Top::kInfinityAndNans}, {kFp16, "FP16", 5, 10, Top::kInfinityAndNans},
    {kBf16, "BF16", 8, 7, Top::kInfinityAndNans},  {kE4M3, "E4M3", 4, 3, Top::kLastCodeIsNan},
    {kE5M2, "E5M2", 5, 2, Top::kInfinityAndNans},  {kE2M1, "E2M1", 2, 1, Top::kNumbers},
};

const Format& format_of(DataType type) {
  for (const Format& format : kFormats) {
    if (format.type == type) return format;
  }
  throw Refusal{kNotSupported, concat("data type ", type, " is not modelled")};
}

double decode_magnitude(const Format& format, uint32_t code) {
  if (format.top == Top::kLastCodeIsNan && code == format.sign_bit() - 1) return kNan;
  if (format.top == Top::kInfinityAndNans && code >= format.first_top_code()) {
    return code == format.first_top_code() ? kInfinity : kNan;
  }
  const int exponent = static_cast<int>(code / format.hidden_bit());
  const uint32_t significand = code % format.hidden_bit() + (exponent ? format.hidden_bit() : 0);
  return std::ldexp(significand, std::max(exponent, 1) - format.bias() - format.mantissa_bits);
}

uint32_t encode_magnitude(const Format& format, double value) {
  const uint32_t infinity = format.first_top_code();
  if (std::isnan(value)) return format.sign_bit() - 1;
  if (value == 0) return 0;
  const int min_exponent = 1 - format.bias();
  const int exponent = std::max(std::ilogb(value), min_exponent);
  if (exponent > format.bias()) return infinity;
  const double significand = std::nearbyint(std::ldexp(value, format.mantissa_bits - exponent));
  // Adding lets the hidden bit, and a carry out of the rounding, step the exponent field.
  return static_cast<uint32_t>(exponent - min_exponent) * format.hidden_bit() +
         static_cast<uint32_t>(significand);
}

}  // namespace

const char* name_of(DataType type) { return format_of(type).name; }

int bits_of(DataType type) { return format_of(type).bits(); }

// Partial copies of `code` assume a little-endian host, as CUDA itself does.
double load(DataType type, const void* array, int64_t index) {
  const Format& format = format_of(type);
  const auto* first = static_cast<const uint8_t*>(array) + index * format.bits() / 8;
  uint32_t code = 0;
  if (format.bits() == 4) {
    code = index % 2 == 0 ? *first % 16 : *first / 16;
  } else {
    std::memcpy(&code, first, format.bits() / 8);
  }
  const double magnitude = decode_magnitude(format, code & ~format.sign_bit());
  return code & format.sign_bit() ? -magnitude : magnitude;
}

void store(DataType type, void* array, int64_t index, double value) {
  const Format& format = format_of(type);
  const uint32_t sign = std::signbit(value) ? format.sign_bit() : 0;
  const uint32_t code = sign | encode_magnitude(format, std::fabs(value));
  const int bytes = format.bits() / 8;
  std::memcpy(static_cast<uint8_t*>(array) + index * bytes, &code, bytes);
}

double decode_ue8m0(uint8_t code) { return code == 255 ? kNan : std::ldexp(1.0, code - 127); }

// cuBLASLt ignores the top bit.
double decode_ue4m3(uint8_t code) { return decode_magnitude(format_of(kE4M3), code & 0x7F); }

}  // namespace lt_mock
