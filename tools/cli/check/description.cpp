// What a plugin says of itself and of its devices.
#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

#include <lockstep/plugin/detail/signature.hpp>

#include "check/checks.hpp"

namespace lockstep::check {
namespace {

bool is_word(std::string_view text) {
  return !text.empty() &&
         text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string_view::npos;
}

void check_operations(const detail::Tables& tables) {
  const std::string own = std::string(tables.descriptor.name) + ".";
  std::set<std::string_view> seen;
  for (const lks_operation& entry : tables.operations) {
    const std::string_view name = entry.name;
    if (!name.starts_with("lks.") && !name.starts_with(own))
      fail(R"(the operation "{}" starts with neither "lks." nor "{}")", name, own);
    if (!seen.insert(name).second) fail("it lists {} twice", name);
    if (!plugin::detail::parse_signature(entry.signature))
      fail("{} has the broken signature \"{}\"", name, entry.signature);
    if (entry.types == 0) fail("{} has no types", name);
  }
}

std::string check_descriptor(const BarePlugin& plugin, const std::filesystem::path& file) {
  const lks_plugin& descriptor = plugin.tables.descriptor;
  if (!is_word(descriptor.name))
    fail("its name \"{}\" has more than lower-case letters, digits and underscores",
         descriptor.name);
  if (const std::string wanted = fmt::format("liblockstep_{}.so", descriptor.name);
      file.filename() != wanted)
    fail("its name is \"{}\", so its file must be {}, not {}", descriptor.name, wanted,
         file.filename().string());
  if (descriptor.version == nullptr || descriptor.description == nullptr)
    fail("it has no version, or no description");
  for (const lks_option& option : plugin.tables.options) {
    if (!is_word(option.name))
      fail("the option \"{}\" has more than lower-case letters, digits and underscores",
           option.name);
    if (option.default_value == nullptr || option.help == nullptr)
      fail("the option {} has no default, or no help", option.name);
  }
  check_operations(plugin.tables);
  entering("extension");
  if (descriptor.extension != nullptr && descriptor.extension("lks.of_a_later_version") != nullptr)
    fail("it gives a table for an extension that it cannot know");
  return {};
}

std::string check_devices(const BarePlugin& plugin) {
  std::set<std::string> uuids;
  const int count = count_devices(plugin);
  for (int index = 0; index < count; ++index) {
    const lks_device_info info = describe_device(plugin, index);
    if (info.name[0] == '\0' || std::memchr(info.name, 0, sizeof(info.name)) == nullptr)
      fail("device {} has no name, or one with no final NUL", index);
    if (!std::has_single_bit(info.alignment) || info.alignment < sizeof(double))
      fail("device {} has the alignment {}, and not a power of two from 8", index, info.alignment);
    if (info.largest_allocation == 0 || info.largest_allocation > info.memory_bytes)
      fail("device {} has {} bytes, and {} as its largest allocation", index, info.memory_bytes,
           info.largest_allocation);
    if (info.largest_allocation < (4U << 20U))
      fail("the checks need allocations of 4 MiB, and device {} has none above {} bytes", index,
           info.largest_allocation);
    if (!uuids.emplace(std::begin(info.uuid), std::end(info.uuid)).second)
      fail("device {} has the UUID of an earlier one", index);
    if (std::memcmp(info.uuid, describe_device(plugin, index).uuid, sizeof(info.uuid)) != 0)
      fail("the UUID of device {} changes", index);
  }
  {
    const Fixture first(plugin);
    const Fixture beside(plugin);
  }
  const Fixture afterwards(plugin);
  return fmt::format("device {} of {}: {}", plugin.device, count, afterwards.info.name);
}

}  // namespace

Checks description_checks(const std::filesystem::path& file) {
  return {{"descriptor", "It loads, its tables are whole, and its names are well formed", "",
           [file](const BarePlugin& plugin) { return check_descriptor(plugin, file); }},
          {"devices", "It has a device, describes each, and can open one more than once",
           "descriptor", check_devices}};
}

}  // namespace lockstep::check
