// The descriptor of the opencl backend.
#include <string_view>

#include "device.hpp"
#include "operations.hpp"

const lks_plugin* lks_plugin_entry() {
  static constexpr lks_plugin kPlugin{
      .struct_size = sizeof(lks_plugin),
      .abi_major = LKS_ABI_MAJOR,
      .abi_minor = LKS_ABI_MINOR,
      .name = "opencl",
      .version = "1.0.0",
      .description = "OpenCL 1.2 devices, with the core set of operations",
      .options = nullptr,
      .backend = &lockstep::plugin::kBackend<opencl::Device>,
      .extension = [](const char* name) -> const void* {
        static const lks_operations kOperations = lockstep::plugin::table_of({opencl::core_set()});
        static constexpr lks_arithmetic kArithmetic{
            sizeof(lks_arithmetic), [](lks_device*) -> uint32_t { return LKS_ARITHMETIC_VERSION; }};
        if (std::string_view(name) == LKS_EXTENSION_ARITHMETIC) return &kArithmetic;
        return std::string_view(name) == LKS_EXTENSION_OPERATIONS ? &kOperations : nullptr;
      },
  };
  return &kPlugin;
}
