#include "rules.h"

#include <string>

#include "formats.h"
#include "refusal.h"

namespace lt_mock {
namespace {

constexpr char kMatrixNames[] = "ABCD";

// The largest power of two that divides the address, up to `limit`.
uintptr_t alignment_of(const void* pointer, uintptr_t limit) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(pointer) | limit;
  return bits & (~bits + 1);
}

void require_aligned(const void* pointer, uintptr_t bytes, const std::string& what) {
  const uintptr_t actual = alignment_of(pointer, bytes);
  require_kernel(actual == bytes, what, " must be aligned to ", bytes, " bytes, but has only ",
                 actual);
}

uint32_t least_alignment(const Problem& problem, const Layout& layout) {
  return problem.narrow() ? 16 : bits_of(layout.type) / 8;
}

std::string transposes(const Desc& desc) {
  return concat(desc.trans_a == kOpT ? 'T' : 'N', desc.trans_b == kOpT ? 'T' : 'N');
}

// Everything that selects a kernel. Addresses are left out: they may change between calls.
std::string signature(const Problem& problem) {
  const Desc& desc = problem.desc;
  std::string text = transposes(desc);
  for (const Layout& layout : problem.layouts()) {
    text +=
        concat(", ", name_of(layout.type), " ", layout.rows, "x", layout.cols, " ld ", layout.ld);
  }
  for (const Scale& scale : {desc.a_scale, desc.b_scale}) {
    text += scale.pointer ? concat(", scale mode ", scale.mode) : ", no scale pointer";
  }
  return concat(text, ", epilogue ", desc.epilogue, ", pointer mode ", desc.pointer_mode,
                ", fast accum ", desc.fast_accum != 0);
}

void check_settings(const Desc& desc) {
  require_kernel(desc.compute_type == kCompute32F, "compute type ", desc.compute_type,
                 " is not CUBLAS_COMPUTE_32F");
  require_kernel(desc.scale_type == kFp32, "scale type ", desc.scale_type, " is not CUDA_R_32F");
  require_kernel(desc.pointer_mode == kHostPointers || desc.pointer_mode == kDevicePointers,
                 "pointer mode ", desc.pointer_mode, " is not modelled");
  for (Operation op : {desc.trans_a, desc.trans_b}) {
    require_valid(op == kOpN || op == kOpT, "operation ", op, " is neither OP_N nor OP_T");
  }
}

void check_shapes(const Problem& problem) {
  for (int i = 0; i < 4; ++i) {
    const Layout layout = problem.layouts()[i];
    require_valid(layout.rows >= 0 && layout.cols >= 0, kMatrixNames[i], " has a negative size");
    require_valid(layout.ld >= layout.rows, "leading dimension ", layout.ld, " of ",
                  kMatrixNames[i], " is below its ", layout.rows, " rows");
  }
  const Operand a = problem.operand_a();
  const Operand b = problem.operand_b();
  require_valid(a.k() == b.k(), "shapes disagree: k is ", a.k(), " in A and ", b.k(), " in B");
  for (const Layout& out : {problem.c, problem.d}) {
    require_valid(out.rows == a.outer() && out.cols == b.outer(),
                  "shapes disagree: C and D must be ", a.outer(), "x", b.outer(), ", not ",
                  out.rows, "x", out.cols);
  }
}

void check_types(const Problem& problem) {
  const DataType a = problem.a.type, b = problem.b.type, c = problem.c.type, d = problem.d.type;
  const bool pair_exists = is_fp8(a) ? is_fp8(b) && (a == kE4M3 || b == kE4M3) : a == b;
  require_kernel(pair_exists, "no kernel multiplies ", name_of(a), " by ", name_of(b));
  require_kernel(!is_narrow(d), "a D of type ", name_of(d), " is not modelled");
  require_kernel(c == d, "C is ", name_of(c), " but D is ", name_of(d));
  require_kernel(problem.narrow() || d == a || d == kFp32, name_of(a), " operands cannot write ",
                 name_of(d));
}

void check_scale_modes(const Problem& problem) {
  const Desc& desc = problem.desc;
  for (const Scale& scale : {desc.c_scale, desc.d_scale, desc.d_out_scale}) {
    require_kernel(!scale.pointer && scale.mode == kScalar,
                   "a wide C or D takes no scale pointer or scale mode");
  }
  require_kernel(!desc.amax_d, "a wide D takes no amax pointer");

  const ScaleMode mode = desc.a_scale.mode;
  const bool both_span_128 = desc.a_scale.spans_128() && desc.b_scale.spans_128();
  require_kernel(mode == desc.b_scale.mode || both_span_128, "scale modes differ: ", mode,
                 " for A and ", desc.b_scale.mode, " for B");
  require_kernel(mode >= kScalar && mode <= kBlk128x128, "scale mode ", mode, " is not modelled");
  require_kernel(mode != kBlk128x128 || desc.b_scale.mode != kBlk128x128,
                 "A and B cannot both have 128x128 scales");
  require_kernel(!both_span_128 || (problem.d.rows % 4 == 0 && problem.d.cols % 4 == 0),
                 "128-wide scales need m and n to be multiples of 4");
  const DataType type = problem.a.type;
  const bool mode_fits =
      is_fp8(type) ? mode != kVec16Ue4m3 : mode == (type == kE2M1 ? kVec16Ue4m3 : kScalar);
  require_kernel(mode_fits, "scale mode ", mode, " does not go with ", name_of(type));
}

void check_scale_pointer(const Platform& platform, const Operand& operand) {
  const Scale& scale = operand.scale;
  const std::string what = concat("the scale pointer of ", operand.name);
  require_kernel(is_narrow(operand.layout.type) || !scale.pointer, what,
                 " is set, but a wide tensor takes none");
  require_valid(scale.pointer || scale.mode == kScalar, what, " must be set for scale mode ",
                scale.mode, ", before the heuristic too");
  // From 12.9 a bug makes even a single float need 16 bytes. The fix came with CUDA 13.1 Update 1;
  // 13.4.0, from CUDA 13.2 Update 1, is a cuBLAS version known to be later than that.
  const bool scalar_bug = platform.version >= 120900 && platform.version < 130400;
  require_aligned(scale.pointer, scale.mode != kScalar || scalar_bug ? 16 : 4, what);
}

// Which GPU and library run a narrow product, and in which layouts.
void check_platform(const Platform& platform, const Desc& desc) {
  const int sm = platform.compute_capability;
  const ScaleMode mode = desc.a_scale.mode;
  bool gpu_fits = sm >= 89;
  size_t first_version = 0;
  if (mode >= kOuterVec) {
    gpu_fits = sm == 90;
    first_version = 120900;
  } else if (mode != kScalar) {
    gpu_fits = sm >= 100;
    first_version = sm >= 120 ? 120804 : 120800;
  }
  require_kernel(gpu_fits, "SM", sm, " has no 8- or 4-bit kernel with scale mode ", mode);
  require_kernel(platform.version >= first_version, "scale mode ", mode, " on SM", sm,
                 " needs cuBLAS version ", first_version, ", not ", platform.version);
  const bool any_layout = sm / 10 == 10 && mode != kVec16Ue4m3;
  require_kernel(any_layout || transposes(desc) == "TN", "scale mode ", mode, " on SM", sm,
                 " needs layout TN, not ", transposes(desc));
}

void check_narrow_extents(const Problem& problem) {
  const int64_t k = problem.operand_a().k();
  require_kernel(problem.desc.a_scale.block() == 0 || k % 32 == 0, "k = ", k,
                 " must be a multiple of 32 with block scales");
  for (int i = 0; i < 4; ++i) {
    const Layout layout = problem.layouts()[i];
    const int per_16_bytes = 128 / bits_of(layout.type);
    require_kernel(layout.rows % per_16_bytes == 0, "contiguous extent ", layout.rows, " of ",
                   kMatrixNames[i], " must be a multiple of ", per_16_bytes);
    require_kernel(layout.ld % per_16_bytes == 0, "leading dimension ", layout.ld, " of ",
                   kMatrixNames[i], " must be a multiple of ", per_16_bytes);
  }
}

void check_epilogue(const Problem& problem) {
  const Desc& desc = problem.desc;
  if (desc.epilogue == kEpilogueDefault) return;
  require_kernel(problem.has_bias(), "epilogue ", desc.epilogue, " is not modelled");
  require_valid(desc.bias != nullptr, "the bias pointer must be set, before the heuristic too");
  const DataType type = problem.bias_type();
  require_kernel(desc.bias_type == kDefaultBiasType || desc.bias_type == type, "bias must be ",
                 name_of(type), " for this product, not data type ", desc.bias_type);
  require_aligned(desc.bias, bits_of(type) / 8, "the bias");
}

}  // namespace

void check_problem(const Platform& platform, const Problem& problem) {
  check_settings(problem.desc);
  check_shapes(problem);
  check_types(problem);
  check_scale_modes(problem);
  check_scale_pointer(platform, problem.operand_a());
  check_scale_pointer(platform, problem.operand_b());
  if (problem.narrow()) {
    check_platform(platform, problem.desc);
    check_narrow_extents(problem);
  }
  check_epilogue(problem);
}

void check_preference(const Problem& problem, const Preference& preference) {
  require_valid(preference.reduction_scheme_mask <= 7, "reduction scheme mask ",
                preference.reduction_scheme_mask, " has unknown bits");
  for (int i = 0; i < 4; ++i) {
    const uint32_t claimed = preference.alignment[i];
    const uint32_t needed = least_alignment(problem, problem.layouts()[i]);
    require_valid(claimed != 0 && (claimed & (claimed - 1)) == 0, "preferred alignment ", claimed,
                  " of ", kMatrixNames[i], " is not a power of two");
    require_kernel(claimed >= needed, kMatrixNames[i], " must be aligned to ", needed,
                   " bytes, but the preference offers ", claimed);
  }
}

void check_buffers(const Problem& problem, const Buffers& buffers) {
  require_valid(buffers.alpha && buffers.beta, "alpha or beta is null");
  require_aligned(buffers.alpha, 4, "alpha");
  require_aligned(buffers.beta, 4, "beta");
  for (int i = 0; i < 4; ++i) {
    const Layout layout = problem.layouts()[i];
    const void* pointer = buffers.matrices()[i];
    const char name = kMatrixNames[i];
    const bool unused = layout.empty() || (name == 'C' && load(kFp32, buffers.beta, 0) == 0);
    require_valid(pointer || unused, name, " is null");
    require_aligned(pointer, least_alignment(problem, layout), concat(name));
  }
  require_valid(buffers.c != buffers.d || problem.c == problem.d,
                "C == D needs matching descriptors, even when beta is 0");
  require_valid(buffers.workspace || buffers.workspace_size == 0, "a workspace of ",
                buffers.workspace_size, " bytes is null");
  require_valid(alignment_of(buffers.workspace, 256) == 256,
                "the workspace must be aligned to 256 bytes");
}

void check_plan(const Plan& plan, const Problem& problem, const Buffers& buffers) {
  const std::string planned = signature(plan.problem);
  const std::string given = signature(problem);
  bool accepted = planned == given;
  for (const Problem& other : plan.accepted) accepted = accepted || signature(other) == given;
  require_kernel(accepted, "the algo was made for another problem: (", planned, "), not (", given,
                 ")");
  require_valid(buffers.workspace_size >= plan.preference.workspace_bytes, "the algo needs ",
                plan.preference.workspace_bytes, " bytes of workspace, not ",
                buffers.workspace_size);
  for (int i = 0; i < 4; ++i) {
    require_aligned(buffers.matrices()[i], plan.preference.alignment[i],
                    concat("as the algo's preference claimed, ", kMatrixNames[i]));
  }
  // The bias has no preference attribute: the heuristic takes its alignment from the pointer. No
  // load is wider than 16 bytes, so more than that cannot matter.
  if (problem.has_bias()) {
    require_aligned(problem.desc.bias, alignment_of(plan.problem.desc.bias, 16),
                    "as it was when the algo was made, the bias");
  }
}

}  // namespace lt_mock
