#include "device.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "stream.hpp"

namespace opencl {
namespace {

constexpr const char* kSource =
#include "kernels.inc"
    ;

template <class Value>
Value property(cl_device_id device, cl_device_info name) {
  Value value{};
  check(clGetDeviceInfo(device, name, sizeof(value), &value, nullptr), "describe a device");
  return value;
}

// The standard operations need doubles, subnormals, and division that rounds correctly.
bool is_exact(cl_device_id device) {
  constexpr cl_device_fp_config kNeeded = CL_FP_DENORM | CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
  return (property<cl_device_fp_config>(device, CL_DEVICE_SINGLE_FP_CONFIG) & kNeeded) == kNeeded &&
         property<cl_device_fp_config>(device, CL_DEVICE_DOUBLE_FP_CONFIG) != 0;
}

// Those of all platforms, in their order.
std::vector<cl_device_id> find_devices() {
  constexpr cl_uint kMost = 64;
  std::array<cl_platform_id, kMost> platforms{};
  cl_uint count = 0;
  if (clGetPlatformIDs(kMost, platforms.data(), &count) != CL_SUCCESS || count == 0)
    throw plugin::Error(LKS_NO_DEVICE, "no OpenCL platform is installed");
  std::vector<cl_device_id> devices;
  for (cl_uint i = 0; i < std::min(count, kMost); ++i) {
    std::array<cl_device_id, kMost> own{};
    cl_uint found = 0;
    if (clGetDeviceIDs(platforms.at(i), CL_DEVICE_TYPE_ALL, kMost, own.data(), &found) !=
        CL_SUCCESS)
      continue;
    std::copy_if(own.begin(), own.begin() + std::min(found, kMost), std::back_inserter(devices),
                 is_exact);
  }
  if (devices.empty())
    throw plugin::Error(LKS_NO_DEVICE,
                        "no OpenCL device has doubles, subnormals and correctly rounded division");
  return devices;
}

std::string build_log(cl_program program, cl_device_id device) {
  std::size_t size = 0;
  clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, 0, nullptr, &size);
  std::string log(size, '\0');
  clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, size, log.data(), nullptr);
  return log;
}

}  // namespace

int Device::count(const plugin::Host& /*host*/) { return static_cast<int>(find_devices().size()); }

void Device::describe(const plugin::Host& /*host*/, int index, lks_device_info& info) {
  cl_device_id device = find_devices().at(index);
  info.flags = LKS_DEVICE_ASYNCHRONOUS;
  if ((property<cl_device_type>(device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU) == 0)
    info.flags |= LKS_DEVICE_ACCELERATOR;
  plugin::copy_text(info.name, property<std::array<char, 1024>>(device, CL_DEVICE_NAME).data());
  std::memcpy(info.uuid, &index, sizeof(index));  // OpenCL 1.2 has none, so the order stands in.
  info.memory_bytes = property<cl_ulong>(device, CL_DEVICE_GLOBAL_MEM_SIZE);
  info.largest_allocation = property<cl_ulong>(device, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
  info.alignment = property<cl_uint>(device, CL_DEVICE_MEM_BASE_ADDR_ALIGN) / 8;
}

Device::Device(const plugin::Host& /*host*/, int index)
    : id_(find_devices().at(index)),
      context_(
          create<Context>("open the device", clCreateContext, nullptr, 1, &id_, nullptr, nullptr)) {
  const char* source = kSource;
  program_ = create<Program>("load the kernels", clCreateProgramWithSource, context_.get(), 1,
                             &source, nullptr);
  if (clBuildProgram(program_.get(), 1, &id_,
                     "-cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt -w", nullptr,
                     nullptr) != CL_SUCCESS)
    throw plugin::Error(LKS_NO_DEVICE,
                        "cannot compile the kernels: " + build_log(program_.get(), id_));
}

lks_memory* Device::allocate(std::uint64_t bytes) {
  return reinterpret_cast<lks_memory*>(
      create<Memory>("allocate", clCreateBuffer, context_.get(), CL_MEM_READ_WRITE, bytes, nullptr)
          .release());
}

std::unique_ptr<plugin::Stream> Device::create_stream(int /*role*/) {
  return std::make_unique<Stream>(context_.get(), id_, program_.get());
}

std::unique_ptr<plugin::Event> Device::create_event() { return std::make_unique<Event>(); }

}  // namespace opencl
