// One cuBLASLt call in the library's own column-major terms: D[m, n] = op(A)[m, k] op(B)[k, n].
#pragma once

#include <array>
#include <memory>

#include "gemm/cublaslt_api.h"
#include "runtime/workspace.h"

namespace te {

constexpr size_t kCublasWorkspaceBytes = size_t{32} << 20;  // advised for SM90 and later

struct MatmulOperand {
  const void* data;
  const void* scales;  // null for none
  lt::DataType type;
  bool transposed;
  int64_t ld;
  lt::ScaleMode scale_mode = lt::kScalar;
};

struct Matmul {
  int64_t m, n, k;
  MatmulOperand a, b;
  bool fast_accumulation;
  lt::DataType d_type;  // also C's and the bias's
  const void* c;
  void* d;
  int64_t ldc, ldd;
  const void* bias;
  const float *alpha, *beta;
  bool scalars_on_device;

  // Everything that the choice of an algorithm depends on.
  using Key = std::array<int64_t, 23>;
  Key key() const;
};

// The descriptors of the calls with one key. Threads must not use them at the same time.
struct Descriptors {
  template <class T>
  using Owned = std::unique_ptr<T, lt::Status (*)(T*)>;

  Descriptors(const lt::Api& api, const Matmul& matmul);

  // Sets what may differ between such calls.
  void point_at(const lt::Api& api, const Matmul& matmul);

  Owned<lt::Desc> operation;
  Owned<lt::Layout> a, b, c, d;
};

Descriptors::Owned<lt::Preference> make_preference(const lt::Api& api, const Matmul& matmul,
                                                   lt::ReductionScheme schemes);

}  // namespace te
