// Launches the cast kernels.
#include "cast/quantize_kernel.cuh"
#include "cast/reduce_kernels.cuh"

namespace te {
namespace {

template <class T>
void launch_tiles(void (*kernel)(CastJob), const char* name, const CastJob& job,
                  NVTEStream stream) {
  constexpr int kBytes = Tile<T>::kBytes;
  if (kBytes + sizeof(TileScales) > 48 * 1024) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  }
  // The limits on a tensor's size keep this below 2^27.
  const auto tiles = static_cast<unsigned>(job.tiles_down() * job.tiles_across());
  kernel<<<tiles, kTileThreads, kBytes, static_cast<cudaStream_t>(stream)>>>(job);
  check_launch(name);
}

template <class Format, class T>
void launch(const CastJob& job, NVTEStream stream) {
  if constexpr (Format::kReduce == Reduce::kTensorAmax) {
    launch_tiles<T>(tensor_amax_kernel<T>, "tensor_amax_kernel", job, stream);
  }
  if constexpr (Format::kReduce == Reduce::kLineScales) {
    launch_tiles<T>(line_scales_kernel<Format, T>, "line_scales_kernel", job, stream);
  }
  launch_tiles<T>(quantize_kernel<Format, T>, "quantize_kernel", job, stream);
}

}  // namespace

void quantize_on_gpu(const CastJob& job, NVTEStream stream) {
  with_format(job, [&](auto tag) {
    using Format = typename decltype(tag)::type;
    with_wide_type(job.input.dtype,
                   [&](auto zero) { launch<Format, decltype(zero)>(job, stream); });
  });
}

}  // namespace te
