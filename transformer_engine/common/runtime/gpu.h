// The CUDA runtime as the rest of the core sees it. gpu.cu implements this, or no_gpu.cpp in a
// host-only build.
#pragma once

#include <transformer_engine/device.h>

namespace te {

// Where work runs: a GPU and one of its streams, or the host.
struct Queue {
  int device;
  NVTEStream stream;
  bool on_host() const { return device == kNVTEHost; }
};

struct GpuInfo {
  int compute_capability;
  bool has_kernels;
  int cooperative_blocks;  // one per SM, or 0 without cooperative launches
};

// Fails, naming the reason, if there is no such GPU.
const GpuInfo& gpu_info(int device);

// Makes a GPU current for a scope. Does nothing for the host.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  [[maybe_unused]] int previous_ = kNVTEHost;
};

// Lets one-time set-up call the driver while this thread is capturing a CUDA graph.
class SetupScope {
 public:
  explicit SetupScope(int device);
  ~SetupScope();
  SetupScope(const SetupScope&) = delete;
  SetupScope& operator=(const SetupScope&) = delete;

 private:
  [[maybe_unused]] int previous_mode_ = -1;
};

// Fails if the latest kernel launch did.
void check_launch(const char* kernel);

}  // namespace te
