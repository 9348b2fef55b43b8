// A GPU's health, from NVML. That comes with the driver, and a toolkit may lack its header.
#include <exception>
#include <string>

#include "library.hpp"
#include "vendor.hpp"

namespace lockstep::gpu::vendor {
namespace {

// The values of nvml.h.
enum Result : int { kSuccess = 0, kGpuIsLost = 15, kResetRequired = 16 };
constexpr int kUncorrected = 1;
constexpr int kSinceTheDriverLoaded = 0;

struct Nvml {
  Library library{"libnvidia-ml.so.1"};
  Result (*init)() = library["nvmlInit_v2"];
  Result (*shutdown)() = library["nvmlShutdown"];
  const char* (*describe)(Result) = library["nvmlErrorString"];
  Result (*find)(const char*, void**) = library["nvmlDeviceGetHandleByPciBusId_v2"];
  Result (*count_errors)(void*, int, int,
                         unsigned long long*) = library["nvmlDeviceGetTotalEccErrors"];
};

// NVML numbers all the host's GPUs, whatever CUDA_VISIBLE_DEVICES says, hence the PCI address.
void ask(const char* pci_address, lks_health_report& report) {
  const Nvml nvml;
  Result result = nvml.init();
  const char* action = "NVML cannot start: ";
  if (result == kSuccess) {
    void* device = nullptr;
    unsigned long long errors = 0;
    action = "NVML cannot reach the GPU: ";
    result = nvml.find(pci_address, &device);
    if (result == kSuccess) {
      report.state = LKS_HEALTH_PRESENT;
      action = "NVML cannot count the GPU's memory errors: ";
      result = nvml.count_errors(device, kUncorrected, kSinceTheDriverLoaded, &errors);
    }
    if (result == kSuccess) report.uncorrected_errors = static_cast<std::int64_t>(errors);
    if (result == kGpuIsLost || result == kResetRequired) report.state = LKS_HEALTH_LOST;
    nvml.shutdown();
  }
  if (result != kSuccess)
    plugin::copy_text(report.detail, std::string(action) + nvml.describe(result));
}

void read(const char* pci_address, lks_health_report* report) noexcept {
  report->uncorrected_errors = -1;
  plugin::ErrorSlot error;
  if (plugin::guard(&error, [&] { ask(pci_address, *report); }) != LKS_OK)
    plugin::copy_text(report->detail, error.message);
}

}  // namespace

const lks_health* health() {
  static constexpr lks_health kTable{sizeof(lks_health), read};
  return &kTable;
}

}  // namespace lockstep::gpu::vendor
