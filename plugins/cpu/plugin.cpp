// The CPU backend's descriptor.
#include <string_view>

#include <lockstep/plugin/collectives.hpp>

#include "collectives/communicator.hpp"
#include "device.hpp"
#include "operations/operations.hpp"

namespace lockstep::cpu {
namespace {

const lks_operations* operations() {
  static const lks_operations kTable = plugin::table_of(
      {elementwise_operations(), loss_operations(), matmul_operations(), movement_operations(),
       optimizer_operations(), random_operations(), reduction_operations()});
  return &kTable;
}

constexpr lks_collectives kCollectives =
    plugin::collectives<Device, Communicator>(LKS_BIT(LKS_SHARD_SUM + 1) - 1);

constexpr lks_foreign_memory kForeignMemory{
    .struct_size = sizeof(lks_foreign_memory),
    .wrap = [](lks_device*, void* address, uint64_t, lks_memory** memory,
               lks_error*) -> lks_status {
      *memory = static_cast<lks_memory*>(address);
      return LKS_OK;
    },
    .unwrap = [](lks_device*, lks_memory*) {},
};

const void* extension(const char* text) {
  const std::string_view name = text;
  if (name == LKS_EXTENSION_OPERATIONS) return operations();
  if (name == LKS_EXTENSION_COLLECTIVES) return &kCollectives;
  if (name == LKS_EXTENSION_FOREIGN_MEMORY) return &kForeignMemory;
  return nullptr;
}

constexpr lks_plugin kPlugin{
    .struct_size = sizeof(lks_plugin),
    .abi_major = LKS_ABI_MAJOR,
    .abi_minor = LKS_ABI_MINOR,
    .name = "cpu",
    .version = LOCKSTEP_VERSION,
    .description = "The host's processors, with collectives over shared memory and Gloo",
    .options = nullptr,
    .backend = &plugin::kBackend<Device>,
    .extension = extension,
};

}  // namespace
}  // namespace lockstep::cpu

const lks_plugin* lks_plugin_entry() { return &lockstep::cpu::kPlugin; }
