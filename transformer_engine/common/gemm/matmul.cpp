#include "gemm/matmul.h"

namespace te {
namespace {

template <class T>
using Owned = Descriptors::Owned<T>;

// cuBLASLt's kernels ask for no more than 16, and fewer classes mean fewer heuristic queries.
uint32_t alignment_of(const void* pointer) {
  const auto bits = reinterpret_cast<uintptr_t>(pointer) | 16;
  return static_cast<uint32_t>(bits & ~(bits - 1));
}

template <class T>
void set_attribute(const lt::Api& api, lt::Desc* desc, lt::DescAttribute attribute, T value) {
  check(api, api.MatmulDescSetAttribute(desc, attribute, &value, sizeof(value)),
        "setting an attribute");
}

Owned<lt::Desc> make_operation(const lt::Api& api, const Matmul& matmul) {
  lt::Desc* made = nullptr;
  check(api, api.MatmulDescCreate(&made, lt::kCompute32F, lt::kF32), "creating a descriptor");
  Owned<lt::Desc> desc(made, api.MatmulDescDestroy);
  const auto set = [&](auto attribute, auto value) { set_attribute(api, made, attribute, value); };
  set(lt::kTransA, matmul.a.transposed ? lt::kOpT : lt::kOpN);
  set(lt::kTransB, matmul.b.transposed ? lt::kOpT : lt::kOpN);
  if (matmul.scalars_on_device) set(lt::kPointerMode, lt::kPointersOnDevice);
  if (matmul.fast_accumulation) set(lt::kFastAccum, int8_t{1});
  if (matmul.a.scale_mode != lt::kScalar) {
    set(lt::kAScaleMode, matmul.a.scale_mode);
    set(lt::kBScaleMode, matmul.b.scale_mode);
  }
  if (matmul.bias) {
    set(lt::kEpilogue, lt::kEpilogueBias);
    set(lt::kBiasDataType, matmul.d_type);
  }
  return desc;
}

Owned<lt::Layout> make_layout(const lt::Api& api, lt::DataType type, int64_t rows, int64_t cols,
                              int64_t ld) {
  lt::Layout* made = nullptr;
  check(api, api.MatrixLayoutCreate(&made, type, rows, cols, ld), "creating a matrix layout");
  return {made, api.MatrixLayoutDestroy};
}

// `rows` and `cols` are those of op(X).
Owned<lt::Layout> make_layout(const lt::Api& api, const MatmulOperand& x, int64_t rows,
                              int64_t cols) {
  if (x.transposed) std::swap(rows, cols);
  return make_layout(api, x.type, rows, cols, x.ld);
}

}  // namespace

Matmul::Key Matmul::key() const {
  // clang-format off
  return {m, n, k,
          a.type, a.transposed, a.ld, alignment_of(a.data),
          b.type, b.transposed, b.ld, alignment_of(b.data),
          d_type, ldc, ldd, alignment_of(c), alignment_of(d), c == d,
          a.scale_mode, b.scale_mode, a.scales != nullptr, fast_accumulation, scalars_on_device,
          bias ? alignment_of(bias) : 0};
  // clang-format on
}

Descriptors::Descriptors(const lt::Api& api, const Matmul& matmul)
    : operation(make_operation(api, matmul)),
      a(make_layout(api, matmul.a, matmul.m, matmul.k)),
      b(make_layout(api, matmul.b, matmul.k, matmul.n)),
      c(make_layout(api, matmul.d_type, matmul.m, matmul.n, matmul.ldc)),
      d(make_layout(api, matmul.d_type, matmul.m, matmul.n, matmul.ldd)) {
  point_at(api, matmul);
}

void Descriptors::point_at(const lt::Api& api, const Matmul& matmul) {
  if (matmul.a.scales) set_attribute(api, operation.get(), lt::kAScalePointer, matmul.a.scales);
  if (matmul.b.scales) set_attribute(api, operation.get(), lt::kBScalePointer, matmul.b.scales);
  if (matmul.bias) set_attribute(api, operation.get(), lt::kBiasPointer, matmul.bias);
}

Owned<lt::Preference> make_preference(const lt::Api& api, const Matmul& matmul,
                                      lt::ReductionScheme schemes) {
  lt::Preference* made = nullptr;
  check(api, api.MatmulPreferenceCreate(&made), "creating a preference");
  Owned<lt::Preference> preference(made, api.MatmulPreferenceDestroy);
  const auto set = [&](lt::PreferenceAttribute attribute, auto value) {
    check(api, api.MatmulPreferenceSetAttribute(made, attribute, &value, sizeof(value)),
          "setting a preference");
  };
  set(lt::kMaxWorkspaceBytes, uint64_t{kCublasWorkspaceBytes});
  set(lt::kReductionSchemeMask, schemes);
  set(lt::kMinAlignmentA, alignment_of(matmul.a.data));
  set(lt::kMinAlignmentB, alignment_of(matmul.b.data));
  set(lt::kMinAlignmentC, alignment_of(matmul.c));
  set(lt::kMinAlignmentD, alignment_of(matmul.d));
  return preference;
}

}  // namespace te
