#include "linear/side_streams.h"
#include "runtime/error.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>
#endif

namespace te::linear {

#ifdef __CUDACC__
namespace {

// A wait refers to the event's latest record, so one event serves any number of them.
bool order(NVTEStream earlier, const NVTEStream* later, int count, void* event) {
  const auto marker = static_cast<cudaEvent_t>(event);
  bool ok = cudaEventRecord(marker, static_cast<cudaStream_t>(earlier)) == cudaSuccess;
  for (int i = 0; ok && i < count; ++i) {
    ok = cudaStreamWaitEvent(static_cast<cudaStream_t>(later[i]), marker) == cudaSuccess;
  }
  return ok;
}

}  // namespace

SideStreams::SideStreams(const NVTEStreams& streams, int device) : streams_(streams) {
  if (device == kNVTEHost || streams.side_count == 0) return;
  cudaEvent_t event = nullptr;
  if (cudaEventCreateWithFlags(&event, cudaEventDisableTiming) == cudaSuccess) {
    event_ = event;
    if (order(streams.main, streams.side, streams.side_count, event)) return;
    cudaEventDestroy(event);
  }
  fail(kNVTERuntimeError,
       "forking the side streams failed: ", cudaGetErrorString(cudaGetLastError()));
}

bool SideStreams::try_to_join() noexcept {
  if (!event_) return true;
  bool ok = true;
  for (int i = 0; i < streams_.side_count; ++i) {
    ok = order(streams_.side[i], &streams_.main, 1, event_) && ok;
  }
  cudaEventDestroy(static_cast<cudaEvent_t>(event_));
  event_ = nullptr;
  return ok;
}

void SideStreams::join() {
  if (try_to_join()) return;
  fail(kNVTERuntimeError,
       "joining the side streams failed: ", cudaGetErrorString(cudaGetLastError()));
}
#else
SideStreams::SideStreams(const NVTEStreams& streams, int) : streams_(streams) {}
bool SideStreams::try_to_join() noexcept { return event_ == nullptr; }
void SideStreams::join() {}
#endif

// After a failed step the caller frees memory that the side streams may still be using.
SideStreams::~SideStreams() { try_to_join(); }

}  // namespace te::linear
