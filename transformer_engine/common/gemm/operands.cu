#include "cast/decode.h"
#include "cast/relayout.h"
#include "gemm/operands.h"
#include "runtime/for_each.h"

namespace te {
namespace {

// Decoded NVFP4 reaches 2688; an eighth of that fits E4M3.
constexpr float kRoundedFactor = 0.125f;

// Both operands and the scalars in one launch, which is what a small layer's time consists of.
template <class Out>
struct DecodeBoth {
  Decode<Out> a, b;
  uint32_t a_lines;
  DeviceScalars scalars;

  TE_HOST_DEVICE void operator()(uint32_t line, uint32_t run) const {
    if (line >= a_lines) return b(line - a_lines, run);
    a(line, run);
    if (line == 0 && run == 0 && scalars.target) scalars();
  }
};

Copy reserve_decoded(const Copy& source, NVTEDType dtype, Workspace& workspace) {
  Copy target = padded_like(source, kNVTELayoutGemm);
  const int64_t element_bytes = dtype == kNVTEFloat8E4M3 ? 1 : 2;
  target.dtype = dtype;
  target.pitch = round_up(source.length, kGemmPadding) * element_bytes;
  target.data = workspace.take(target.data_bytes());
  return target;
}

Copy reserve_relaid(const Copy& source, NVTELayout layout, Workspace& workspace) {
  if (source.layout == layout) return source;
  Copy target = padded_like(source, layout);
  // Plain data stays where it is if it has no padding to gain.
  const bool data_fits = layout == kNVTELayoutGemm && source.vectorized && !source.across &&
                         source.stored_rows == target.stored_rows && source.pitch == target.pitch;
  target.data = data_fits ? source.data : workspace.take(target.data_bytes());
  target.scales = workspace.take(target.scale_bytes());
  return target;
}

}  // namespace

lt::DataType lt_type(NVTEDType dtype) {
  switch (dtype) {
    case kNVTEFloat32:
      return lt::kF32;
    case kNVTEFloat16:
      return lt::kF16;
    case kNVTEBFloat16:
      return lt::kBF16;
    case kNVTEFloat8E4M3:
      return lt::kE4M3;
    case kNVTEFloat8E5M2:
      return lt::kE5M2;
    case kNVTEFloat4E2M1:
      return lt::kE2M1;
    default:
      fail(kNVTEInvalidArgument, "cuBLASLt has no matrices of ", name_of(dtype));
  }
}

DeviceScalars::DeviceScalars(const Scalars& scalars, const float* amax_a, const float* amax_b,
                             Workspace& workspace)
    : pointers{}, values{1.f, 0.f}, amax_a(amax_a), amax_b(amax_b), factor(1.f) {
  const float* given[] = {scalars.alpha, scalars.beta};
  for (const int i : {0, 1}) {
    if (scalars.on_device) pointers[i] = given[i];
    if (!scalars.on_device && given[i]) values[i] = *given[i];
  }
  float* reserved = workspace.take<float>(2);
  target = scalars.on_device || amax_a ? reserved : nullptr;
}

void DeviceScalars::write(const Queue& queue) const {
  if (target) for_each(queue, 1, 1, *this);
}

Operands::Operands(const Copy& a, const Copy& b, NVTEGemmPath path, NVTEDType output,
                   Workspace& workspace)
    : path_(path), sources_{a, b} {
  // Decoded NVFP4 is exact in FP16 too, and cuBLASLt writes FP16 only from FP16.
  const bool as_f16 = a.scaling == kNVTENVFP4 && output == kNVTEFloat16;
  const NVTEDType decoded = as_f16 ? kNVTEFloat16 : kNVTEBFloat16;
  for (const int i : {0, 1}) {
    if (path == kNVTEPathNative) {
      targets_[i] = reserve_relaid(sources_[i], kNVTELayoutGemm, workspace);
    } else if (path == kNVTEPathFolded) {
      targets_[i] = reserve_relaid(sources_[i], kNVTELayoutFolded, workspace);
    } else {
      const NVTEDType dtype = path == kNVTEPathRounded ? kNVTEFloat8E4M3 : decoded;
      targets_[i] = reserve_decoded(sources_[i], dtype, workspace);
    }
  }
}

void Operands::describe(Matmul& matmul) const {
  const Copy &a = targets_[0], &b = targets_[1];
  matmul.m = a.stored_rows;
  matmul.n = b.lines;
  matmul.k = round_up(a.length, kGemmPadding);
  matmul.a = {a.data, a.scales, lt_type(a.dtype), true, matmul.k};
  matmul.b = {b.data, b.scales, lt_type(b.dtype), false, matmul.k};
  matmul.scale_mode = lt::kScalar;
  if (path_ == kNVTEPathFolded) matmul.scale_mode = lt::kOuterVector;
  if (path_ == kNVTEPathNative) matmul.scale_mode = a.is_fp4() ? lt::kVec16UE4M3 : lt::kVec32UE8M0;
}

template <class Out>
void Operands::decode(const DeviceScalars& scalars, const Queue& queue) const {
  const float factor = path_ == kNVTEPathRounded ? kRoundedFactor : 1.f;
  const int64_t length = round_up(sources_[0].length, kGemmPadding);
  DecodeBoth<Out> both{{sources_[0], reinterpret_cast<Out*>(targets_[0].data), length, factor},
                       {sources_[1], reinterpret_cast<Out*>(targets_[1].data), length, factor},
                       static_cast<uint32_t>(targets_[0].stored_rows),
                       scalars};
  both.scalars.factor = 1.f / (factor * factor);
  for_each(queue, targets_[0].stored_rows + sources_[1].lines, both.a.runs(), both);
}

void Operands::prepare(DeviceScalars scalars, const Queue& queue) const {
  if (path_ == kNVTEPathRounded) return decode<E4M3>(scalars, queue);
  if (path_ == kNVTEPathDecoded) {
    const bool as_f16 = targets_[0].dtype == kNVTEFloat16;
    return as_f16 ? decode<F16>(scalars, queue) : decode<BF16>(scalars, queue);
  }
  for (const int i : {0, 1}) {
    const Copy &source = sources_[i], &target = targets_[i];
    if (source.layout == target.layout) continue;
    if (path_ == kNVTEPathFolded) {
      fold(source, target, queue);
    } else {
      swizzle_scales(source, target, queue);
      if (target.data != source.data) pad_data(source, target, queue);
    }
  }
  scalars.write(queue);
}

}  // namespace te
