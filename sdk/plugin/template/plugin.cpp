// The descriptor, and an operation of this backend's own.
#include <array>
#include <string_view>

#include <lockstep/plugin/types.hpp>

#include "device.hpp"

namespace backend {
namespace {

// y = factor * x + y. Its parameters follow the signature below, or it does not compile.
void axpy(Stream& /*stream*/, lks_type /*type*/, lks_buffer y, lks_buffer x, std::int64_t count,
          double factor) {
  for (std::int64_t i = 0; i < count; ++i)
    at<float>(y)[i] += static_cast<float>(factor) * at<float>(x)[i];
}

constexpr std::array kOwnOperations{plugin::operation<axpy>(
    "@NAME@.axpy", "update y, read x, int count, real factor", plugin::kF32)};

const void* extension(const char* name) {
  static const lks_operations kOperations = plugin::table_of({core_set(), kOwnOperations});
  return std::string_view(name) == LKS_EXTENSION_OPERATIONS ? &kOperations : nullptr;
}

constexpr std::array<const lks_option*, 2> kOptions{&kMemoryOption, nullptr};

constexpr lks_plugin kPlugin{
    .struct_size = sizeof(lks_plugin),
    .abi_major = LKS_ABI_MAJOR,
    .abi_minor = LKS_ABI_MINOR,
    .name = "@NAME@",
    .version = "0.1.0",
    .description = "The @NAME@ backend",
    .options = kOptions.data(),
    .backend = &plugin::kBackend<Device>,
    .extension = extension,
};

}  // namespace
}  // namespace backend

const lks_plugin* lks_plugin_entry() { return &backend::kPlugin; }
