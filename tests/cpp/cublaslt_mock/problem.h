// What the caller's descriptors and arguments hold. Matrices are column-major, as in cuBLASLt.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "api.h"

namespace lt_mock {

struct Platform {
  int compute_capability = 120;
  size_t version = 130100;
};

// Sizes count elements, also for 4-bit types.
struct Layout {
  DataType type;
  int64_t rows;
  int64_t cols;
  int64_t ld;

  bool empty() const { return rows == 0 || cols == 0; }
  bool operator==(const Layout& other) const {
    return type == other.type && rows == other.rows && cols == other.cols && ld == other.ld;
  }
};

struct Scale {
  const void* pointer = nullptr;
  ScaleMode mode = kScalar;

  // Elements along k that share a scale; 0 unless the mode is block-scaled.
  int64_t block() const { return mode == kVec16Ue4m3 ? 16 : mode == kVec32Ue8m0 ? 32 : 0; }
  bool spans_128() const { return mode == kVec128 || mode == kBlk128x128; }
};

constexpr DataType kDefaultBiasType = static_cast<DataType>(-1);

// Each field has the size and the default of its attribute.
struct Desc {
  ComputeType compute_type = kCompute32F;
  DataType scale_type = kFp32;
  PointerMode pointer_mode = kHostPointers;
  Operation trans_a = kOpN;
  Operation trans_b = kOpN;
  Epilogue epilogue = kEpilogueDefault;
  const void* bias = nullptr;
  DataType bias_type = kDefaultBiasType;
  Scale a_scale, b_scale, c_scale, d_scale, d_out_scale;
  void* amax_d = nullptr;
  int8_t fast_accum = 0;
};

struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reduction_scheme_mask = 7;
  std::array<uint32_t, 4> alignment = {256, 256, 256, 256};  // of A, B, C and D
};

// A or B, seen as `outer` vectors of length k whichever way it is stored. Scales are indexed in
// this view, which is why their layout ignores the transpose flags.
struct Operand {
  const char* name;
  Layout layout;
  Scale scale;
  bool k_contiguous;

  int64_t outer() const { return k_contiguous ? layout.cols : layout.rows; }
  int64_t k() const { return k_contiguous ? layout.rows : layout.cols; }
  int64_t index(int64_t vector, int64_t position) const {
    return k_contiguous ? vector * layout.ld + position : position * layout.ld + vector;
  }
};

inline bool is_fp8(DataType type) { return type == kE4M3 || type == kE5M2; }
inline bool is_narrow(DataType type) { return is_fp8(type) || type == kE2M1; }

// Everything the heuristic sees.
struct Problem {
  Desc desc;
  Layout a, b, c, d;

  Operand operand_a() const { return {"A", a, desc.a_scale, desc.trans_a == kOpT}; }
  Operand operand_b() const { return {"B", b, desc.b_scale, desc.trans_b == kOpN}; }
  std::array<Layout, 4> layouts() const { return {a, b, c, d}; }
  bool narrow() const { return is_narrow(a.type); }
  bool has_bias() const { return desc.epilogue == kEpilogueBias; }
  DataType bias_type() const { return narrow() && d.type == kFp32 ? kBf16 : d.type; }
};

// What only the matmul sees.
struct Buffers {
  const void* alpha;
  const void* beta;
  const void* a;
  const void* b;
  const void* c;
  void* d;
  void* workspace;
  size_t workspace_size;

  std::array<const void*, 4> matrices() const { return {a, b, c, d}; }
};

// What an algo was made for.
struct Plan {
  Problem problem;
  Preference preference;
  int32_t id, splits, stages_id;
  std::vector<Problem> accepted = {};  // by cublasLtMatmulAlgoCheck
};

}  // namespace lt_mock
