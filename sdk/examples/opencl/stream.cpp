#include "stream.hpp"

#include <utility>

namespace opencl {

bool Event::complete() {
  cl_int state = CL_QUEUED;
  check(clGetEventInfo(marker_.get(), CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof(state), &state,
                       nullptr),
        "query an event");
  // After a command has failed, OpenCL promises nothing of its context.
  if (state < 0)
    throw plugin::Error::lost_device("a command has failed with OpenCL error " +
                                     std::to_string(state));
  if (state != CL_COMPLETE) return false;
  if (range_error_.is_set == 0) return true;
  throw plugin::Error(
      LKS_INVALID_ARGUMENT,
      "the index or label " + std::to_string(range_error_.index) + " is out of range");
}

Stream::Stream(cl_context context, cl_device_id device, cl_program program)
    : program_(program),
      queue_(create<Queue>("create a queue", clCreateCommandQueue, context, device, 0)) {
  RangeError none;
  range_error_ = create<Memory>("create a queue", clCreateBuffer, context, CL_MEM_COPY_HOST_PTR,
                                sizeof(none), &none);
}

void Stream::upload(lks_buffer to, const void* from, std::uint64_t bytes) {
  check(clEnqueueWriteBuffer(queue_.get(), memory_of(to), CL_FALSE, to.offset, bytes, from, 0,
                             nullptr, nullptr),
        "upload");
}

void Stream::download(void* to, lks_buffer from, std::uint64_t bytes) {
  check(clEnqueueReadBuffer(queue_.get(), memory_of(from), CL_FALSE, from.offset, bytes, to, 0,
                            nullptr, nullptr),
        "download");
}

void Stream::copy(lks_buffer to, lks_buffer from, std::uint64_t bytes) {
  check(clEnqueueCopyBuffer(queue_.get(), memory_of(from), memory_of(to), from.offset, to.offset,
                            bytes, 0, nullptr, nullptr),
        "copy");
}

void Stream::record(plugin::Event& event) {
  auto& own = static_cast<Event&>(event);
  own.range_error_ = {};
  if (std::exchange(may_have_range_error_, false)) {
    static constexpr RangeError kNone;
    const lks_buffer place{reinterpret_cast<lks_memory*>(range_error_.get()), 0};
    download(&own.range_error_, place, sizeof(RangeError));
    upload(place, &kNone, sizeof(RangeError));
  }
  cl_event marker = nullptr;
  check(clEnqueueMarkerWithWaitList(queue_.get(), 0, nullptr, &marker), "record an event");
  own.marker_.reset(marker);
  // The host only polls, and a queue need not start until it is flushed.
  check(clFlush(queue_.get()), "start a queue");
}

void Stream::wait(plugin::Event& event) {
  cl_event marker = static_cast<Event&>(event).marker_.get();
  check(clEnqueueBarrierWithWaitList(queue_.get(), 1, &marker, nullptr), "wait for an event");
}

lks_buffer Stream::range_error() {
  may_have_range_error_ = true;
  return {reinterpret_cast<lks_memory*>(range_error_.get()), 0};
}

cl_kernel Stream::kernel_named(const std::string& name) {
  Kernel& kernel = kernels_[name];
  if (!kernel) kernel = create<Kernel>("find a kernel", clCreateKernel, program_, name.c_str());
  return kernel.get();
}

void Stream::enqueue(cl_kernel kernel, std::size_t items) {
  // Always the same, since a driver may compile a kernel anew for each size.
  constexpr std::size_t kGroup = 64;
  const std::size_t all = (items + kGroup - 1) / kGroup * kGroup;
  check(
      clEnqueueNDRangeKernel(queue_.get(), kernel, 1, nullptr, &all, &kGroup, 0, nullptr, nullptr),
      "launch a kernel");
}

}  // namespace opencl
