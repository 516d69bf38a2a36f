#include <transformer_engine/cast.h>

#include "cast/folded.h"
#include "cast/read.h"
#include "cast/relayout.h"
#include "runtime/for_each.h"

namespace te {
namespace {

struct SwizzleScales {
  Copy source, target;
  int64_t blocks;

  // One word: four neighbouring scales of a line.
  TE_HOST_DEVICE void operator()(uint32_t line, uint32_t word) const {
    Pack<uint8_t, 4> codes{};
    TE_UNROLL
    for (uint32_t i = 0; i < 4; ++i) {
      if (line < source.lines && 4 * word + i < blocks) {
        codes.at[i] = source.scales[source.scale_offset(line, 4 * word + i)];
      }
    }
    codes.store(target.scales + target.scale_offset(line, 4 * word));
  }
};

// Writes one word: the four MXFP8 scales that replace the scale of one block of 128.
struct SpreadScales {
  Copy source, target;

  TE_HOST_DEVICE void operator()(uint32_t line, uint32_t word) const {
    const auto code =
        static_cast<uint8_t>(bits_of(read_scale(source, line, word * kFp8Block)) >> 23);
    Pack<uint8_t, 4> codes{};
    TE_UNROLL
    for (uint32_t i = 0; i < 4; ++i) codes.at[i] = (4 * word + i) * 32 < source.length ? code : 0;
    codes.store(target.scales + target.scale_offset(line, 4 * word));
  }
};

// Swaps the grid's axes, so that a warp reads contiguous bytes from a copy that is stored across.
template <class Run>
struct ByLine {
  Run run;
  TE_HOST_DEVICE void operator()(uint32_t index, uint32_t line) const { run(line, index); }
};

template <class Run>
void for_each_run(const Run& run, const Queue& queue) {
  const int64_t lines = run.target.stored_rows, runs = run.target.pitch / 16;
  if (run.source.across) return for_each(queue, runs, lines, ByLine<Run>{run});
  for_each(queue, lines, runs, run);
}

struct PadData {
  Copy source, target;

  TE_HOST_DEVICE void operator()(uint32_t line, uint32_t run) const {
    read_codes<16>(source, line, 16 * run).store(target.data + line * target.pitch + 16 * run);
  }
};

struct FoldScalesInto {
  Copy target;

  TE_HOST_DEVICE void operator()(const LineQuad& quad, const Copy&, int /*side*/) const {
    fold_scales(quad, target);
  }
};

template <class E>
struct FoldData {
  Copy source, target;

  TE_HOST_DEVICE void operator()(uint32_t line, uint32_t run) const {
    const uint8_t folded = target.scales[target.scale_offset(line, run / 2)];
    const float ratio = multiply(read_scale(source, line, 16 * run), Folded::multiplier(folded));
    read_scaled<E, 16>(source, line, 16 * run, ratio)
        .store(target.data + line * target.pitch + 16 * run);
  }
};

int64_t blocks_of(const Copy& copy) { return ceil_div(copy.length, copy.block_length()); }

}  // namespace

void swizzle_scales(const Copy& source, const Copy& target, const Queue& queue) {
  for_each(queue, target.scale_lines, target.scale_blocks / 4,
           SwizzleScales{source, target, blocks_of(source)});
}

void spread_scales(const Copy& source, const Copy& target, const Queue& queue) {
  for_each(queue, target.scale_lines, target.scale_blocks / 4, SpreadScales{source, target});
}

void pad_data(const Copy& source, const Copy& target, const Queue& queue) {
  for_each_run(PadData{source, target}, queue);
}

void fold(const Copy& source, const Copy& target, const Queue& queue) {
  const bool is_plain = source.layout == kNVTELayoutPlain;
  if (is_plain) swizzle_scales(source, target, queue);
  const QuadsOfBoth<FoldScalesInto> quads{is_plain ? target : source, Copy{}, {target}};
  for_each(queue, quads.warps(queue.on_host()), lanes_of(queue), quads);
  if (source.dtype == kNVTEFloat8E4M3) return for_each_run(FoldData<E4M3>{source, target}, queue);
  for_each_run(FoldData<E5M2>{source, target}, queue);
}

}  // namespace te

using namespace te;

NVTEStatus nvte_swizzle_scaling_factors(const NVTETensor* input, const NVTETensor* output,
                                        NVTEStream stream) {
  return guarded([&] {
    Copy sources[2] = {describe_copy(input, false, "input"), describe_copy(input, true, "input")};
    Copy targets[2] = {describe_copy(output, false, "output"),
                       describe_copy(output, true, "output")};
    require(!sources[0].has_float_scales(), "input is ", name_of(input->scaling),
            ", whose FP32 scales are never swizzled");
    require(input->layout == kNVTELayoutPlain, "input must have the plain layout");
    require(output->layout == kNVTELayoutGemm, "output must have the GEMM layout");
    require(output->scaling == input->scaling, "output is ", name_of(output->scaling),
            " but input is ", name_of(input->scaling));
    require_same_device(*output, "output", *input, "input");
    require_shape(*output, "output", input->rows, input->cols);
    if (input->rows * input->cols == 0) return;
    require(output->rowwise.scales || output->columnwise.scales, "output has no scales to write");

    for (const bool columnwise : {false, true}) {
      const char* side = columnwise ? ".columnwise.scales" : ".rowwise.scales";
      void* from = (columnwise ? input->columnwise : input->rowwise).scales;
      void* to = (columnwise ? output->columnwise : output->rowwise).scales;
      require(!to || from, "input", side, " is NULL");
      require(!to || to != from, "output", side, " is input's; the swizzle cannot work in place");
      require(is_aligned(to, 16), "output", side, " is not 16-byte aligned");
      sources[columnwise].scales = static_cast<uint8_t*>(from);
      targets[columnwise].scales = static_cast<uint8_t*>(to);
    }
    const DeviceScope scope(input->device);
    for (const int i : {0, 1}) {
      if (targets[i].scales) swizzle_scales(sources[i], targets[i], {input->device, stream});
    }
  });
}
