// nvte_quantize: checks the request and hands it to the host loops or the CUDA kernels.
#include <transformer_engine/cast.h>

#include "cast/formats.h"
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

}  // namespace

void reset_maxima(const CastJob& job, const Queue& queue) {
  const ResetMaxima reset(job);
  for_each(queue, 2, reset.longest(), reset);
}

}  // namespace te

using namespace te;

NVTEStatus nvte_quantize_v2(const NVTETensor* input, const NVTETensor* output,
                            const NVTEQuantizationConfig* config, NVTEStream stream) {
  return guarded([&] {
    const CastJob job = make_job(input, output, config ? *config : NVTEQuantizationConfig{});
    const Queue queue{input->device, stream};
    const DeviceScope scope(queue.device);
    if (job.input.rows * job.input.cols == 0) return reset_maxima(job, queue);
    if (queue.on_host()) return quantize_on_host(job);
#ifdef __CUDACC__
    quantize_on_gpu(job, queue);
#endif
  });
}

NVTEStatus nvte_quantize(const NVTETensor* input, const NVTETensor* output, NVTEStream stream) {
  return nvte_quantize_v2(input, output, nullptr, stream);
}
