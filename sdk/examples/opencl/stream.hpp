// Streams as in-order command queues, and events as markers in them.
#pragma once

#include <map>

#include <lockstep/plugin/backend.hpp>

#include "opencl.hpp"

namespace opencl {

// What a kernel writes when it meets an index out of range. kernels/ has the same layout.
struct RangeError {
  cl_long index = 0;
  cl_int is_set = 0;
};

class Event final : public plugin::Event {
 public:
  bool complete() override;

 private:
  friend class Stream;

  Marker marker_;
  RangeError range_error_;  // Arrives before the marker completes.
};

class Stream final : public plugin::Stream {
 public:
  Stream(cl_context context, cl_device_id device, cl_program program);

  void upload(lks_buffer to, const void* from, std::uint64_t bytes) override;
  void download(void* to, lks_buffer from, std::uint64_t bytes) override;
  void copy(lks_buffer to, lks_buffer from, std::uint64_t bytes) override;
  void record(plugin::Event& event) override;
  void wait(plugin::Event& event) override;

  // Runs a kernel on at least `items` work items, and gives it that number as its first argument.
  // A buffer becomes two arguments: its memory and its offset.
  template <class... Arguments>
  void launch(const std::string& name, std::int64_t items, const Arguments&... arguments) {
    if (items == 0) return;
    cl_kernel kernel = kernel_named(name);
    cl_uint place = 0;
    set(kernel, place, items);
    (set(kernel, place, arguments), ...);
    enqueue(kernel, items);
  }

  // For a kernel that checks indices. The next event reports what it finds.
  [[nodiscard]] lks_buffer range_error();

 private:
  static void set(cl_kernel kernel, cl_uint& place, lks_buffer buffer) {
    set(kernel, place, memory_of(buffer));
    set(kernel, place, buffer.offset);
  }

  template <class Value>
  static void set(cl_kernel kernel, cl_uint& place, Value value) {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): a cl_mem is passed as the pointer that it is.
    check(clSetKernelArg(kernel, place++, sizeof(value), static_cast<const void*>(&value)),
          "pass an argument");
  }

  [[nodiscard]] cl_kernel kernel_named(const std::string& name);
  void enqueue(cl_kernel kernel, std::size_t items);

  cl_program program_;
  Queue queue_;
  Memory range_error_;
  bool may_have_range_error_ = false;
  std::map<std::string, Kernel>
      kernels_;  // A kernel keeps its arguments, so no two streams share one.
};

}  // namespace opencl
