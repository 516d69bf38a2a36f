// nvte_quantize: checks the request and hands it to the host loops or the CUDA kernels.
#include <transformer_engine/cast.h>

#include "cast/folded.h"
#include "runtime/for_each.h"

namespace te {
namespace {

void check_block_format(const NVTEQuantizationConfig& config, NVTEScalingMode output) {
  if (config.block_length == 0 && config.scale_dtype == kNVTEByte) return;
  const bool mxfp8 = config.block_length == 32 && config.scale_dtype == kNVTEFloat8E8M0;
  const bool nvfp4 = config.block_length == 16 && config.scale_dtype == kNVTEFloat8E4M3;
  require(mxfp8 || nvfp4, "no format has block_length ", config.block_length, " with scale_dtype ",
          name_of(config.scale_dtype), "; MXFP8 is (32, E8M0) and NVFP4 is (16, E4M3)");
  const NVTEScalingMode named = mxfp8 ? kNVTEMXFP8 : kNVTENVFP4;
  require(named == output, "block_length and scale_dtype describe ", name_of(named),
          " but output is ", name_of(output));
}

CastJob make_job(const NVTETensor* input, const NVTETensor* output,
                 const NVTEQuantizationConfig& config) {
  const CastJob job{view_matrix(input, "input"),
                    view_copy(output, false, "output"),
                    view_copy(output, true, "output"),
                    config.square_blocks != 0,
                    config.floor_scales != 0,
                    config.keep_nonfinite != 0,
                    config.rng_seed};
  require_same_device(*output, "output", *input, "input");
  require_shape(*output, "output", input->rows, input->cols);
  require(job.row.present || job.col.present || input->rows * input->cols == 0,
          "output has neither rowwise.data nor columnwise.data");
  check_block_format(config, output->scaling);
  require(!job.seed || output->scaling == kNVTENVFP4,
          "rng_seed is set, but only NVFP4 rounds stochastically");
  require(is_aligned(job.seed, 8), "rng_seed is not 8-byte aligned");
  require(
      !job.floor_scales || (output->scaling == kNVTEMXFP8 && output->layout != kNVTELayoutFolded),
      "floor_scales applies only to MXFP8 in the plain or GEMM layout");
  return job;
}

struct ResetMaxima {
  float* maxima[2];
  int64_t counts[2];
  float start;

  TE_HOST_DEVICE void operator()(int64_t copy, int64_t i) const {
    if (i < counts[copy]) maxima[copy][i] = start;
  }
};

void reset_maxima(const CastJob& job, const Queue& queue) {
  const bool folded = job.row.layout == kNVTELayoutFolded;
  ResetMaxima reset{{}, {}, folded ? folded_scale(0) : 0.f};
  for (const bool columnwise : {false, true}) {
    const Copy& copy = job.copy(columnwise);
    reset.maxima[columnwise] = folded ? copy.line_scales() : copy.amax;
    if (reset.maxima[columnwise]) reset.counts[columnwise] = folded ? copy.stored_rows : 1;
  }
  for_each(queue, 2, std::max(reset.counts[0], reset.counts[1]), reset);
}

}  // namespace
}  // namespace te

using namespace te;

NVTEStatus nvte_quantize_v2(const NVTETensor* input, const NVTETensor* output,
                            const NVTEQuantizationConfig* config, NVTEStream stream) {
  return guarded([&] {
    const CastJob job = make_job(input, output, config ? *config : NVTEQuantizationConfig{});
    const Queue queue{input->device, stream};
    const DeviceScope scope(queue.device);
    reset_maxima(job, queue);
    if (job.input.rows * job.input.cols == 0) return;
    if (queue.on_host()) return quantize_on_host(job);
#ifdef __CUDACC__
    quantize_on_gpu(job, stream);
#endif
  });
}

NVTEStatus nvte_quantize(const NVTETensor* input, const NVTETensor* output, NVTEStream stream) {
  return nvte_quantize_v2(input, output, nullptr, stream);
}
