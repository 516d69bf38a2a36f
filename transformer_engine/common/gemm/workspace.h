#pragma once

#include "formats/bits.h"
#include "gemm/matmul.h"

namespace te {

// Hands out aligned pieces of the caller's workspace. With a null base it only adds up their sizes.
class Workspace {
 public:
  explicit Workspace(void* base) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <class T = uint8_t>
  T* take(int64_t count) {
    const uintptr_t start = base_ + used_;
    used_ += round_up(count * sizeof(T), kWorkspaceAlignment);
    return reinterpret_cast<T*>(start);
  }

  size_t used() const { return used_; }

 private:
  uintptr_t base_;
  size_t used_ = 0;
};

}  // namespace te
