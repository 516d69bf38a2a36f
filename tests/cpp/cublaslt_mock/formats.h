// Number formats, converted by arithmetic on their fields so that they are right by inspection.
#pragma once

#include <cstdint>

#include "api.h"

namespace lt_mock {

// Both refuse a type that is not modelled.
const char* name_of(DataType type);
int bits_of(DataType type);

// Element `index` of an array. Even E2M1 elements are the low nibbles.
double load(DataType type, const void* array, int64_t index);

// Rounds once to FP32, FP16 or BF16, ties to even; overflow gives infinity.
void store(DataType type, void* array, int64_t index, double value);

double decode_ue8m0(uint8_t code);
double decode_ue4m3(uint8_t code);

}  // namespace lt_mock
