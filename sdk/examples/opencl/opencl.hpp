// OpenCL's errors as exceptions, and its handles with owners.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <memory>
#include <string>
#include <type_traits>

#include <lockstep/plugin/error.hpp>

namespace opencl {

namespace plugin = lockstep::plugin;

inline void check(cl_int status, const char* action) {
  if (status == CL_SUCCESS) return;
  const bool is_full = status == CL_MEM_OBJECT_ALLOCATION_FAILURE ||
                       status == CL_INVALID_BUFFER_SIZE || status == CL_OUT_OF_HOST_MEMORY;
  throw plugin::Error(is_full ? LKS_OUT_OF_MEMORY : LKS_FAILED,
                      std::string("cannot ") + action + ": OpenCL error " + std::to_string(status));
}

template <class Handle, cl_int (*Release)(Handle)>
struct Releaser {
  void operator()(Handle handle) const noexcept { Release(handle); }
};

template <class Handle, cl_int (*Release)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<Handle, Release>>;

using Context = Owned<cl_context, clReleaseContext>;
using Kernel = Owned<cl_kernel, clReleaseKernel>;
using Marker = Owned<cl_event, clReleaseEvent>;
using Memory = Owned<cl_mem, clReleaseMemObject>;
using Program = Owned<cl_program, clReleaseProgram>;
using Queue = Owned<cl_command_queue, clReleaseCommandQueue>;

// Calls a function that returns a handle, and whose last parameter is the status.
template <class Owner, class Function, class... Arguments>
Owner create(const char* action, Function function, Arguments... arguments) {
  cl_int status = CL_SUCCESS;
  Owner owner(function(arguments..., &status));
  check(status, action);
  return owner;
}

// OpenCL has no pointers. A memory handle is a cl_mem, and the offset travels beside it.
inline cl_mem memory_of(lks_buffer buffer) { return reinterpret_cast<cl_mem>(buffer.memory); }

}  // namespace opencl
