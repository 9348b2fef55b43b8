#include "device.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "stream.hpp"

namespace lockstep::gpu {
namespace {

vendor::Context open(int index) {
  vendor::probe(index);
  const vendor::Context context(index);
  const Scope scope(context);
  for (const void* kernel : kernels()) {
    GPU(FuncAttributes) attributes{};
    check(GPU(FuncGetAttributes)(&attributes, kernel), "cannot load the kernels");
  }
  return context;
}

}  // namespace

std::vector<const void*>& kernels() {
  static auto* const kKernels = new std::vector<const void*>;  // An exit handler may open a device.
  return *kKernels;
}

// The runtime itself applies the variables that hide devices, so any form that it takes works.
int Device::count(const plugin::Host& /*host*/) {
  vendor::probe(std::nullopt);
  int count = 0;
  const Status status = GPU(GetDeviceCount)(&count);
  check(status == GPU(Success) && count == 0 ? GPU(ErrorNoDevice) : status, "cannot find a GPU");
  return count;
}

void Device::describe(const plugin::Host& /*host*/, int index, lks_device_info& info) {
  vendor::Properties properties{};
  check(GPU(GetDeviceProperties)(&properties, index), "cannot describe the device");
  info.flags = LKS_DEVICE_ASYNCHRONOUS | LKS_DEVICE_ACCELERATOR;
  // The bits of cuBLAS depend on that number, which MIG changes.
  plugin::copy_text(info.name, fmt::format("{} with {} multiprocessors", properties.name,
                                           properties.multiProcessorCount));
  std::ranges::copy(vendor::uuid_of(index, properties), std::begin(info.uuid));
  plugin::copy_text(info.pci_address, fmt::format("{:04x}:{:02x}:{:02x}.0", properties.pciDomainID,
                                                  properties.pciBusID, properties.pciDeviceID));
  info.memory_bytes = info.largest_allocation = properties.totalGlobalMem;
  info.alignment = 256;
}

Device::Device(const plugin::Host& host, int index)
    : host_(host), index_(index), context_(open(index)), range_checks_(context_) {}

void* Device::allocate_staging(std::uint64_t bytes) {
  const Scope scope(context_);
  void* address = nullptr;
  check(vendor::allocate_pinned(&address, bytes), "cannot pin the host's memory");
  return address;
}

void Device::free_staging(void* address) noexcept {
  const Scope scope(context_);
  ignore(vendor::free_pinned(address));
}

lks_memory* Device::wrap(void* address, std::uint64_t bytes) const {
  const Scope scope(context_);
  if (vendor::is_memory_of(index_, address) &&
      vendor::is_memory_of(index_, static_cast<std::byte*>(address) + bytes - 1)) {
    return static_cast<lks_memory*>(address);
  }
  throw plugin::Error(LKS_INVALID_ARGUMENT,
                      fmt::format("that is not memory of {} device {}", vendor::kApi, index_));
}

std::unique_ptr<plugin::Stream> Device::create_stream(int role) {
  return std::make_unique<Stream>(*this, role);
}

std::unique_ptr<plugin::Event> Device::create_event() { return std::make_unique<Event>(*this); }

}  // namespace lockstep::gpu
