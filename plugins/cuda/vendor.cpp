#include "vendor.hpp"

#include <cstring>

#include "errors.hpp"
#include "library.hpp"

namespace lockstep::gpu::vendor {
namespace {

// The runtime cannot say that a thread has no current device: it answers 0, and "restoring" that
// would open a context on device 0. The driver can.
struct Driver {
  Library library{"libcuda.so.1"};
  int (*get_current)(void**) = library["cuCtxGetCurrent"];
  int (*set_current)(void*) = library["cuCtxSetCurrent"];
};

const Driver& driver() {
  static const auto* const kDriver = new Driver;  // Exit handlers may still release memory.
  return *kDriver;
}

}  // namespace

Context::Context(int index) {
  void* previous = nullptr;
  driver().get_current(&previous);
  const cudaError_t status = cudaSetDevice(index);
  driver().get_current(&handle_);
  driver().set_current(previous);
  check(status, "cannot open the device");
}

// NOLINTBEGIN(bugprone-exception-escape): the driver was loaded when the context was made.
Context::Scope::Scope(const Context& context) noexcept {
  switched_ = driver().get_current(&previous_) == 0 && previous_ != context.handle_;
  if (switched_) driver().set_current(context.handle_);
}

Context::Scope::~Scope() {
  if (switched_) driver().set_current(previous_);
}
// NOLINTEND(bugprone-exception-escape)

std::string advice(cudaError_t error) {
  switch (static_cast<int>(error)) {
    case 34:
      return "The libcuda.so that was found is the toolkit's stub, and no driver. Take its folder "
             "off LD_LIBRARY_PATH.";
    case 35:
      return "The NVIDIA driver is missing, or too old for CUDA " +
             std::to_string(CUDART_VERSION / 1000) +
             ". Install it, or in a container pass the GPU in. nvidia-smi shows what there is.";
    case 46: return "Another process holds the GPU exclusively. nvidia-smi shows which.";
    case 100: return "No NVIDIA GPU is visible" + visibility({"CUDA_VISIBLE_DEVICES"}) + ".";
    case 209:
      return "The plugin has no code for this GPU. It was built for " LOCKSTEP_GPU_ARCHITECTURES
             ": add the GPU to LOCKSTEP_CUDA_ARCHITECTURES, and build again.";
    case 222:
      return "The driver is older than the plugin's PTX. Update it, or add the GPU to "
             "LOCKSTEP_CUDA_ARCHITECTURES and build again.";
    case 803: return "The driver's libraries do not match its kernel module. Restart the host.";
    case 802: return "The GPUs' fabric is not ready. Start nvidia-fabricmanager.";
    case 804:
      return "The driver's compatibility package does not suit this GPU. Take it off "
             "LD_LIBRARY_PATH.";
    default: return {};
  }
}

std::array<std::uint8_t, 16> uuid_of(int /*index*/, const Properties& properties) {
  std::array<std::uint8_t, 16> uuid{};
  std::memcpy(uuid.data(), properties.uuid.bytes, uuid.size());
  return uuid;
}

bool is_memory_of(int index, const void* address) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, address), "cannot look up the address");
  return attributes.type == cudaMemoryTypeManaged ||
         (attributes.type == cudaMemoryTypeDevice && attributes.device == index);
}

}  // namespace lockstep::gpu::vendor
