// Launches the cast kernels.
#include <cstdlib>

#include "cast/quantize_kernel.cuh"
#include "cast/reduce_kernels.cuh"

namespace te {
namespace {

template <class T>
void launch_tiles(void (*kernel)(CastJob, TileGrid), const char* name, const CastJob& job,
                  NVTEStream stream, const char* tune) {
  const char* band = getenv(tune);  // TUNE
  const TileGrid grid{static_cast<uint32_t>(job.tiles_down()),
                      static_cast<uint32_t>(job.tiles_across()), band ? (uint32_t)atoi(band) : 1u};
  int bytes = Tile<T>::kBytes;
  if (bytes > 48 * 1024) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  }
  kernel<<<grid.count(), kTileThreads, bytes, static_cast<cudaStream_t>(stream)>>>(job, grid);
  check_launch(name);
}

template <class Format, class T>
void launch(const CastJob& job, NVTEStream stream) {
  if constexpr (Format::kReduce == Reduce::kTensorAmax) {
    launch_tiles<T>(tensor_amax_kernel<T>, "tensor_amax_kernel", job, stream, "BAND1");
  }
  if constexpr (Format::kReduce == Reduce::kLineScales) {
    launch_tiles<T>(line_scales_kernel<Format, T>, "line_scales_kernel", job, stream, "BAND1");
  }
  launch_tiles<T>(quantize_kernel<Format, T>, "quantize_kernel", job, stream, "BAND2");
}

}  // namespace

void quantize_on_gpu(const CastJob& job, NVTEStream stream) {
  with_format(job, [&](auto tag) {
    using Format = typename decltype(tag)::type;
    with_wide_type(job.input.dtype, [&](auto zero) { launch<Format, decltype(zero)>(job, stream); });
  });
}

}  // namespace te
