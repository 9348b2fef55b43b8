#include "vendor.hpp"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "errors.hpp"

namespace lockstep::gpu::vendor {

// Each major version of HIP is a library of its own, and knows nothing of another's streams.
void check_runtime_of(const Library& collectives) {
  if (collectives["hipRuntimeGetVersion"].address == reinterpret_cast<void*>(&hipRuntimeGetVersion))
    return;
  throw plugin::Error(LKS_UNSUPPORTED,
                      "RCCL uses another HIP runtime than the plugin, which was built with HIP " +
                          std::to_string(HIP_VERSION_MAJOR) +
                          ". Build Lockstep with the ROCm that RCCL belongs to, 6.2 or later");
}

std::string advice(hipError_t error) {
  if (error == hipErrorNoBinaryForGpu || error == hipErrorInvalidDeviceFunction) {
    return "The plugin has no code for this GPU. It was built for " LOCKSTEP_GPU_ARCHITECTURES
           ": add the GPU to LOCKSTEP_HIP_ARCHITECTURES and build again, or hide it with "
           "ROCR_VISIBLE_DEVICES.";
  }
  if (error != hipErrorNoDevice) return {};
  std::string text =
      "No AMD GPU is visible" +
      visibility({"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"}) + ".";
  if (access("/dev/kfd", R_OK | W_OK) == 0) return text;
  return text +
         (errno == ENOENT
              ? " There is no /dev/kfd: load the amdgpu driver, or in a container pass the GPU in."
              : " This user may not open /dev/kfd: join the group that owns it.");
}

std::array<std::uint8_t, 16> uuid_of(int index, const Properties& properties) {
  hipUUID given{};
  // A GPU without a serial number has "XX", like all others of its kind.
  if (hipDeviceGetUuid(&given, index) != hipSuccess || given.bytes[0] == 'X' ||
      given.bytes[0] == 0) {
    given = {};
    std::snprintf(given.bytes, sizeof(given.bytes), "%x:%x:%x", properties.pciDomainID,
                  properties.pciBusID, properties.pciDeviceID);
  }
  std::array<std::uint8_t, 16> uuid{};
  std::memcpy(uuid.data(), given.bytes, uuid.size());
  return uuid;
}

bool is_memory_of(int index, const void* address) {
  hipPointerAttribute_t attributes{};
  const hipError_t status = hipPointerGetAttributes(&attributes, address);
  static_cast<void>(hipGetLastError());  // Ordinary memory is an error here.
  // The member that gives the kind of memory has another name in each major version.
  return status == hipSuccess && attributes.devicePointer != nullptr &&
         (attributes.isManaged != 0 ||
          (attributes.hostPointer == nullptr && attributes.device == index));
}

}  // namespace lockstep::gpu::vendor
