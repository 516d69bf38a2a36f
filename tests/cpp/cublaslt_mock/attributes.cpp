#include "attributes.h"

#include <cstring>
#include <initializer_list>

#include "refusal.h"

namespace lt_mock {
namespace {

template <typename T>
Field field(int32_t attribute, T& member) {
  return {attribute, &member, sizeof(T)};
}

Field pick(int32_t attribute, std::initializer_list<Field> fields) {
  for (const Field& candidate : fields) {
    if (candidate.attribute == attribute) return candidate;
  }
  throw Refusal{kInvalidValue, concat("attribute ", attribute, " is unknown or not modelled")};
}

void check_buffer(const Field& target, const void* buffer, size_t size) {
  require_valid(buffer != nullptr, "the buffer for attribute ", target.attribute, " is null");
  require_valid(size == target.size, "attribute ", target.attribute, " has size ", target.size,
                ", not ", size);
}

}  // namespace

void Field::set(const void* buffer, size_t buffer_size) const {
  check_buffer(*this, buffer, buffer_size);
  std::memcpy(address, buffer, size);
}

void Field::get(void* buffer, size_t buffer_size) const {
  check_buffer(*this, buffer, buffer_size);
  std::memcpy(buffer, address, size);
}

Field find_field(Desc& desc, DescAttribute attribute, const Platform& platform) {
  require_valid(attribute < kDescAScaleMode || platform.version >= 120800, "attribute ", attribute,
                " is unknown to cuBLAS version ", platform.version);
  return pick(attribute, {
                             field(kDescComputeType, desc.compute_type),
                             field(kDescScaleType, desc.scale_type),
                             field(kDescPointerMode, desc.pointer_mode),
                             field(kDescTransA, desc.trans_a),
                             field(kDescTransB, desc.trans_b),
                             field(kDescEpilogue, desc.epilogue),
                             field(kDescBiasPointer, desc.bias),
                             field(kDescAScalePointer, desc.a_scale.pointer),
                             field(kDescBScalePointer, desc.b_scale.pointer),
                             field(kDescCScalePointer, desc.c_scale.pointer),
                             field(kDescDScalePointer, desc.d_scale.pointer),
                             field(kDescAmaxDPointer, desc.amax_d),
                             field(kDescFastAccum, desc.fast_accum),
                             field(kDescBiasDataType, desc.bias_type),
                             field(kDescAScaleMode, desc.a_scale.mode),
                             field(kDescBScaleMode, desc.b_scale.mode),
                             field(kDescCScaleMode, desc.c_scale.mode),
                             field(kDescDScaleMode, desc.d_scale.mode),
                             field(kDescDOutScalePointer, desc.d_out_scale.pointer),
                             field(kDescDOutScaleMode, desc.d_out_scale.mode),
                         });
}

Field find_field(Preference& preference, PreferenceAttribute attribute) {
  return pick(attribute, {
                             field(kPrefMaxWorkspaceBytes, preference.workspace_bytes),
                             field(kPrefReductionSchemeMask, preference.reduction_scheme_mask),
                             field(kPrefMinAlignmentA, preference.alignment[0]),
                             field(kPrefMinAlignmentB, preference.alignment[1]),
                             field(kPrefMinAlignmentC, preference.alignment[2]),
                             field(kPrefMinAlignmentD, preference.alignment[3]),
                         });
}

}  // namespace lt_mock
