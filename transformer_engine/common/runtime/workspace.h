// Scratch memory, which the caller of the C API allocates.
#pragma once

#include <transformer_engine/gemm.h>

#include "formats/bits.h"
#include "runtime/error.h"

namespace te {

constexpr size_t kWorkspaceAlignment = 256;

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

// Returns the workspace's memory. Fails if it is misaligned or smaller than `needed`.
inline void* check_workspace(const NVTEWorkspace& workspace, size_t needed) {
  require(needed == 0 || (workspace.data && is_aligned(workspace.data, kWorkspaceAlignment)),
          "workspace.data is NULL or not ", kWorkspaceAlignment, "-byte aligned");
  require(workspace.bytes >= needed, "workspace has ", workspace.bytes, " bytes but needs ",
          needed);
  return workspace.data;
}

}  // namespace te
