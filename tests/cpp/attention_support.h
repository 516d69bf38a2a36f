// Which GPUs must take each family of attention kernels. A test is skipped only where this table
// says that the family is refused, and the core agrees.
#pragma once

#include <transformer_engine/device.h>

#include "tensors.h"

enum class Family { kSm90, kSm120, kFp8, kNvfp4, kDecode };

inline bool must_take(Family family, int capability) {
  switch (family) {
    case Family::kSm90:
    case Family::kFp8:
      return capability == 90;
    case Family::kSm120:
    case Family::kNvfp4:
      return capability == 90 || capability / 10 == 12;
    default:
      return capability >= 80;
  }
}

// For a fixture's SetUp. `reason` is what the family's *_why_not function returned.
inline void require_family(Family family, const char* reason) {
  if (nvte_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  const std::string refusal = reason ? reason : "";
  NVTEDeviceFacts facts;
  ASSERT_OK(nvte_get_device_facts(0, &facts));
  const bool expected = must_take(family, facts.compute_capability);
  ASSERT_EQ(reason == nullptr, expected) << "on SM" << facts.compute_capability << ": " << refusal;
  if (!expected) GTEST_SKIP() << refusal;
}
