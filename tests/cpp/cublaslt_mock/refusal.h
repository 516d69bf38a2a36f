// How a broken rule travels from the check that finds it to the entry point that reports it.
#pragma once

#include <sstream>
#include <string>

#include "api.h"

namespace lt_mock {

struct Refusal {
  Status status;
  std::string reason;
};

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// For calls that are malformed on any GPU.
template <typename... Parts>
void require_valid(bool condition, const Parts&... reason) {
  if (!condition) throw Refusal{kInvalidValue, concat(reason...)};
}

// For well-formed calls that no kernel serves.
template <typename... Parts>
void require_kernel(bool condition, const Parts&... reason) {
  if (!condition) throw Refusal{kNotSupported, concat(reason...)};
}

}  // namespace lt_mock
