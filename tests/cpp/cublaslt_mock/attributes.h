// Maps attribute numbers to descriptor fields. As in cuBLASLt, access checks only the number and
// the size; a bad value surfaces in the heuristic or the matmul.
#pragma once

#include "problem.h"

namespace lt_mock {

struct Field {
  int32_t attribute;
  void* address;
  size_t size;

  void set(const void* buffer, size_t buffer_size) const;
  void get(void* buffer, size_t buffer_size) const;
};

Field find_field(Desc& desc, DescAttribute attribute, const Platform& platform);
Field find_field(Preference& preference, PreferenceAttribute attribute);

}  // namespace lt_mock
