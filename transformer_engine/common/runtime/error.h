// Failures are exceptions inside the core and become a status and a message at the C API.
#pragma once

#include <transformer_engine/transformer_engine.h>

#include <sstream>
#include <stdexcept>
#include <string>

namespace te {

struct Error : std::runtime_error {
  Error(NVTEStatus status, const std::string& message)
      : std::runtime_error(message), status(status) {}
  NVTEStatus status;
};

template <class... Parts>
[[noreturn]] void fail(NVTEStatus status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(kNVTEInvalidArgument, parts...);
}

template <class T>
T& deref(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is NULL");
  return *pointer;
}

NVTEStatus record_error(NVTEStatus status, const char* message) noexcept;

template <class Body>
NVTEStatus guarded(const Body& body) noexcept {
  try {
    body();
    return kNVTESuccess;
  } catch (const Error& error) {
    return record_error(error.status, error.what());
  } catch (const std::exception& error) {
    return record_error(kNVTERuntimeError, error.what());
  }
}

}  // namespace te
