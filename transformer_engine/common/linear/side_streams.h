#pragma once

#include <transformer_engine/linear.h>

namespace te::linear {

// For the length of a scope, forks the side streams from the main one. A CUDA graph captures both
// the fork and the join. The device must be current; on the host this does nothing.
class SideStreams {
 public:
  SideStreams(const NVTEStreams& streams, int device);
  ~SideStreams();
  SideStreams(const SideStreams&) = delete;
  SideStreams& operator=(const SideStreams&) = delete;

  // Makes the main stream wait for the others. Unlike the destructor, it reports a failure.
  void join();

 private:
  bool try_to_join() noexcept;

  NVTEStreams streams_;
  void* event_ = nullptr;  // a cudaEvent_t while the streams are forked
};

}  // namespace te::linear
