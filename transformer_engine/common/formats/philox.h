// Philox4x32-10 (Salmon et al., 2011): 128 random bits from a key and a counter.
#pragma once

#include "formats/bits.h"

namespace te {

TE_HOST_DEVICE Pack<uint32_t, 4> philox(uint64_t key, Pack<uint32_t, 4> counter) {
  auto key0 = static_cast<uint32_t>(key), key1 = static_cast<uint32_t>(key >> 32);
  TE_UNROLL
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53u} * counter.at[0];
    const uint64_t second = uint64_t{0xCD9E8D57u} * counter.at[2];
    counter = {
        {static_cast<uint32_t>(second >> 32) ^ counter.at[1] ^ key0, static_cast<uint32_t>(second),
         static_cast<uint32_t>(first >> 32) ^ counter.at[3] ^ key1, static_cast<uint32_t>(first)}};
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
  return counter;
}

}  // namespace te
