// nvte_update_delayed_scales. On a GPU a warp takes one tensor, and a launch many layers.
#include <transformer_engine/recipe.h>

#include "runtime/for_each.h"

namespace te {
namespace {

struct UpdateScales {
  static constexpr int kBatch = 96;  // within the 4 KB of a kernel's parameters
  NVTEAmaxHistory histories[kBatch];
  NVTEScaleUpdate update;
  int lanes;  // that share a tensor

  // Moves past[1..] one step down. Returns this lane's share of their finite maximum.
  TE_HOST_DEVICE float shift(float* past, int lane) const {
    constexpr int kLoads = 8;
    float largest = 0.f;
    for (int64_t first = lane + 1; first - lane < update.steps; first += kLoads * lanes) {
      float values[kLoads];
      TE_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        values[i] = first + i * lanes < update.steps ? past[first + i * lanes] : 0.f;
        if (values[i] <= kFloatMax) largest = fmaxf(largest, values[i]);
      }
      sync_warp();
      TE_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const int64_t to = first + i * lanes - 1;
        if (to > 0 && to + 1 < update.steps) past[to] = values[i];
      }
    }
    return largest;
  }

  TE_HOST_DEVICE void operator()(uint32_t entry, uint32_t item) const {
    const NVTEAmaxHistory& history = histories[entry];
    const int tensor = item / lanes, lane = item % lanes;
    if (tensor >= history.tensors) return;
    float* past = history.past + int64_t{tensor} * update.steps;
    const float newest = fmaxf(history.amax[tensor], past[0]);
    if (newest == 0.f) return;

    const float largest = fmaxf(newest, largest_in_warp(shift(past, lane)));
    sync_warp();
    if (lane != 0) return;
    past[update.steps - 1] = newest;
    past[0] = history.amax[tensor] = 0.f;
    const float amax = update.most_recent ? newest : largest;
    if (amax <= kFloatMax) history.scale[tensor] = at_most(update.target / amax, kFloatMax);
  }
};

}  // namespace
}  // namespace te

using namespace te;

NVTEStatus nvte_update_delayed_scales(const NVTEAmaxHistory* histories, int64_t count,
                                      const NVTEScaleUpdate* update, int device,
                                      NVTEStream stream) {
  return guarded([&] {
    constexpr int kMaxTensors = 1 << 24;
    require(deref(update, "update").steps >= 1, "update.steps must be at least 1");
    require(count >= 0 && (histories || count == 0), "histories is NULL, or count is negative");
    for (int64_t i = 0; i < count; ++i) {
      const auto& [scale, amax, past, tensors] = histories[i];
      require(tensors >= 1 && tensors <= kMaxTensors && scale && amax && past, "histories[", i,
              "] has a NULL pointer, or not 1 to ", kMaxTensors, " tensors");
    }
    const Queue queue{device, stream};
    const DeviceScope scope(device);
    for (int64_t first = 0; first < count; first += UpdateScales::kBatch) {
      const int64_t size = std::min<int64_t>(UpdateScales::kBatch, count - first);
      UpdateScales body{{}, *update, lanes_of(queue)};
      int64_t tensors = 0;
      for (int64_t i = 0; i < size; ++i) {
        body.histories[i] = histories[first + i];
        tensors = std::max<int64_t>(tensors, body.histories[i].tensors);
      }
      for_each(queue, size, tensors * body.lanes, body);
    }
  });
}
