// Frozen at version 1: never edit this file to follow a change.
//
// The descriptor, and a table for each extension but the native one.
#include <array>
#include <string>
#include <string_view>

#include <lockstep/plugin/collectives.hpp>
#include <lockstep/plugin/reduction.hpp>
#include <lockstep/plugin/shard_tree.hpp>
#include <lockstep/plugin/types.hpp>

#include "device.hpp"

namespace backend {
namespace {

static_assert(plugin::reduce<LKS_MAX>(2, 3) == 3);
static_assert(plugin::split_of(plugin::part_of(11, 2, 0)) == 4);

void axpy(Stream& stream, lks_type /*type*/, lks_buffer y, lks_buffer x, std::int64_t count,
          double factor) {
  stream.host.parallel_for(count, [&](std::uint64_t i) {
    at<float>(y)[i] += static_cast<float>(factor) * at<float>(x)[i];
  });
}

constexpr std::array kOwnOperations{
    plugin::operation<axpy>("v1.axpy", "update y, read x, int count, real factor", plugin::kF32)};

// It meets its peers through the store, and then leaves the collectives to the host.
struct Communicator final : plugin::Communicator {
  Communicator(Device& device, const lks_group& group) {
    const plugin::Store store(group.store);
    store.put("name", "rank " + std::to_string(group.rank));
    const int next = (group.rank + 1) % group.size;
    device.host.log(LKS_LOG_INFO, "v1 has met " + store.get(next, "name"));
    throw plugin::Error(LKS_UNSUPPORTED, "v1 has no transport");
  }

  std::unique_ptr<plugin::Request> start(plugin::Stream& /*stream*/,
                                         const lks_collective& /*collective*/) override {
    throw plugin::Error::lost_device("a communicator that was never made has been used");
  }
  void abort(const char* /*cause*/) noexcept override {}
};

constexpr lks_collectives kCollectives =
    plugin::collectives<Device, Communicator>(LKS_BIT(LKS_SHARD_SUM + 1) - 1);

constexpr lks_foreign_memory kForeignMemory{
    sizeof(lks_foreign_memory),
    [](lks_device*, void* address, std::uint64_t, lks_memory** memory, lks_error* error) {
      return plugin::guard(error, [&] { *memory = static_cast<lks_memory*>(address); });
    },
    [](lks_device*, lks_memory*) {}};

void read_health(const char* /*pci_address*/, lks_health_report* report) {
  report->state = LKS_HEALTH_PRESENT;
  report->uncorrected_errors = 0;
  plugin::copy_text(report->detail, "as good as new");
}

constexpr lks_health kHealth{sizeof(lks_health), read_health};

const void* extension(const char* given) {
  static const lks_operations kOperations = plugin::table_of({core_set(), kOwnOperations});
  const std::string_view name = given;
  if (name == LKS_EXTENSION_OPERATIONS) return &kOperations;
  if (name == LKS_EXTENSION_COLLECTIVES) return &kCollectives;
  if (name == LKS_EXTENSION_FOREIGN_MEMORY) return &kForeignMemory;
  if (name == LKS_EXTENSION_HEALTH) return &kHealth;
  return nullptr;
}

constexpr lks_option kLabel{sizeof(lks_option), LKS_OPTION_TEXT, "label", "an old device",
                            "The device's name"};
constexpr lks_option kMemory{sizeof(lks_option), LKS_OPTION_INTEGER, "memory_mib", "4096",
                             "The largest allocation, in MiB"};
constexpr std::array<const lks_option*, 3> kOptions{&kLabel, &kMemory, nullptr};

constexpr lks_plugin kPlugin{
    .struct_size = sizeof(lks_plugin),
    .abi_major = LKS_ABI_MAJOR,
    .abi_minor = LKS_ABI_MINOR,
    .name = "v1",
    .version = "1.0.0",
    .description = "A backend of the first release",
    .options = kOptions.data(),
    .backend = &plugin::kBackend<Device>,
    .extension = extension,
};

}  // namespace
}  // namespace backend

const lks_plugin* lks_plugin_entry() { return &backend::kPlugin; }
