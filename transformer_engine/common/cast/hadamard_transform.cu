// nvte_hadamard_transform. The NVFP4 cast has the transform built in and does not come here.
#include <transformer_engine/cast.h>

#include "cast/nvfp4.h"
#include "runtime/for_each.h"

namespace te {
namespace {

template <class T>
struct Transform {
  Matrix input, output;

  TE_HOST_DEVICE void operator()(int64_t group, int64_t col) const {
    const int64_t first = group * kStrip;
    Strip strip;
    TE_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      strip[i] = first + i < input.rows ? widen(*input.at<T>(first + i, col)) : 0.f;
    }
    hadamard_unrounded(strip);
    narrow_words<BF16>(strip).store(output.at<BF16>(col, first));
  }
};

}  // namespace
}  // namespace te

using namespace te;

NVTEStatus nvte_hadamard_transform(const NVTETensor* input, const NVTETensor* output,
                                   NVTEStream stream) {
  return guarded([&] {
    const Matrix from = view_matrix(input, "input"), to = view_output(output, "output");
    require_same_device(*output, "output", *input, "input");
    require_shape(*output, "output", from.cols, round_up(from.rows, kStrip));
    require(to.dtype == kNVTEBFloat16, "output has dtype ", name_of(to.dtype), "; expected BF16");
    if (from.rows * from.cols == 0) return;
    require(to.vectorized, "output's rows must start on 16-byte boundaries");

    const DeviceScope scope(input->device);
    with_high_precision_type(from.dtype, [&](auto zero) {
      for_each({input->device, stream}, to.cols / kStrip, from.cols,
               Transform<decltype(zero)>{from, to});
    });
  });
}
