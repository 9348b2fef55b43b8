// An OpenCL device, with its context and its compiled kernels.
#pragma once

#include <lockstep/plugin/backend.hpp>

#include "opencl.hpp"

namespace opencl {

class Device final : public plugin::Device {
 public:
  static int count(const plugin::Host& host);
  static void describe(const plugin::Host& host, int index, lks_device_info& info);

  Device(const plugin::Host& host, int index);

  lks_memory* allocate(std::uint64_t bytes) override;
  void free(lks_memory* memory) noexcept override { clReleaseMemObject(memory_of({memory, 0})); }
  std::unique_ptr<plugin::Stream> create_stream(int role) override;
  std::unique_ptr<plugin::Event> create_event() override;

 private:
  cl_device_id id_;
  Context context_;
  Program program_;
};

}  // namespace opencl
