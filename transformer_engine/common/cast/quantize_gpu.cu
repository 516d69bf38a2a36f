// Launches the cast kernels.
#include "cast/quantize_kernel.cuh"

namespace te {
namespace {

template <class Format, class T>
void launch(CastJob job, const Queue& queue) {
  constexpr int kBytes = Tile<T>::kBytes;
  const auto allow_tile = [](auto kernel) {
    if (kBytes > 32 * 1024) {
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
    }
    return kernel;
  };
  const auto cast = allow_tile(quantize_kernel<Format, T>);
  const auto stream = static_cast<cudaStream_t>(queue.stream);
  // The limits on a tensor's size keep this below 2^27.
  const auto tiles = static_cast<int>(job.tiles_down() * job.tiles_across());

  if constexpr (Format::kReduce != Reduce::kNothing) {
    if (!job.scale && job.first_pass) {
      // Launch overhead dominates a small cast, so one cooperative launch replaces three.
      bool cooperative = true;
      void* arguments[] = {&job, &cooperative};
      if (job.second_pass && tiles <= gpu_info(queue.device).cooperative_blocks) {
        const cudaError_t status =
            cudaLaunchCooperativeKernel(cast, tiles, kTileThreads, arguments, kBytes, stream);
        if (status != cudaErrorCooperativeLaunchTooLarge) return check_launch("quantize_kernel");
        cudaGetLastError();  // this process has only a share of the GPU
      }
      if (!kIsFolded<Format>) reset_maxima(job, queue);
      const auto reduce = allow_tile(reduce_kernel<Format, T>);
      reduce<<<tiles, kTileThreads, kBytes, stream>>>(job);
      check_launch("reduce_kernel");
      if (kIsFolded<Format>) fold_cast_scales(job, queue);
    }
  }
  if (!job.second_pass) return;
  cast<<<tiles, kTileThreads, kBytes, stream>>>(job, false);
  check_launch("quantize_kernel");
}

}  // namespace

void quantize_on_gpu(const CastJob& job, const Queue& queue) {
  with_format(job, [&](auto tag) {
    using Format = typename decltype(tag)::type;
    with_high_precision_type(job.input.dtype,
                             [&](auto zero) { launch<Format, decltype(zero)>(job, queue); });
  });
}

}  // namespace te
