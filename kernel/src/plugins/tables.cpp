#include "plugins/tables.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include <lockstep/error.hpp>

namespace lockstep::detail {
namespace {

template <class Table>
Table copy_of(const Table& table) {
  Table copy{};
  std::memcpy(&copy, &table, std::min<std::size_t>(table.struct_size, sizeof(Table)));
  return copy;
}

template <class Item>
std::vector<Item> copies_of(const Item* const* list) {
  std::vector<Item> items;
  for (; list != nullptr && *list != nullptr; ++list) items.push_back(copy_of(**list));
  return items;
}

template <class Table>
std::optional<Table> extension(const lks_plugin& descriptor, const char* name) {
  const void* table = descriptor.extension != nullptr ? descriptor.extension(name) : nullptr;
  return table != nullptr ? std::optional(copy_of(*static_cast<const Table*>(table)))
                          : std::nullopt;
}

// `names` has the members' names, as the preprocessor spells a list.
template <class... Members>
void require(std::string_view owner, std::string_view names, Members... members) {
  for (const bool is_present : {(members != nullptr)...}) {
    const std::string_view name = names.substr(0, names.find(','));
    if (!is_present)
      throw Error(ErrorCode::failed,
                  fmt::format("{} lacks {}", owner, name.substr(name.find('.') + 1)));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
  }
}

}  // namespace

#define LOCKSTEP_REQUIRE(owner, ...) require(owner, #__VA_ARGS__, __VA_ARGS__)

Tables read_tables(const lks_plugin& given) {
  Tables tables;
  const lks_plugin& plugin = tables.descriptor = copy_of(given);
  if (plugin.abi_major == 0 || plugin.abi_major > LKS_ABI_MAJOR) {
    throw Error(
        ErrorCode::failed,
        fmt::format("it needs version {} of the plugin ABI, and this Lockstep has version {}",
                    plugin.abi_major, LKS_ABI_MAJOR));
  }
  LOCKSTEP_REQUIRE("its descriptor", plugin.name, plugin.backend);

  const lks_backend& b = tables.backend = copy_of(*plugin.backend);
  LOCKSTEP_REQUIRE("its backend table", b.device_count, b.device_describe, b.device_open,
                   b.device_close, b.memory_allocate, b.memory_free, b.memory_address,
                   b.staging_allocate, b.staging_free, b.stream_create, b.stream_destroy, b.upload,
                   b.download, b.copy, b.event_create, b.event_destroy, b.stream_record,
                   b.stream_wait, b.event_query);

  tables.options = copies_of(plugin.options);
  for (const lks_option& option : tables.options) LOCKSTEP_REQUIRE("an option", option.name);

  if (const auto table = extension<lks_operations>(plugin, LKS_EXTENSION_OPERATIONS))
    tables.operations = copies_of(table->list);
  for (const lks_operation& entry : tables.operations)
    LOCKSTEP_REQUIRE(entry.name != nullptr ? entry.name : "an operation", entry.name,
                     entry.signature, entry.run);

  tables.arithmetic = extension<lks_arithmetic>(plugin, LKS_EXTENSION_ARITHMETIC);
  if (const auto& a = tables.arithmetic) LOCKSTEP_REQUIRE(LKS_EXTENSION_ARITHMETIC, (*a).version);
  tables.graphs = extension<lks_graphs>(plugin, LKS_EXTENSION_GRAPHS);
  if (const auto& g = tables.graphs)
    LOCKSTEP_REQUIRE(LKS_EXTENSION_GRAPHS, (*g).is_enabled, (*g).capture_begin, (*g).capture_end);
  tables.collectives = extension<lks_collectives>(plugin, LKS_EXTENSION_COLLECTIVES);
  if (tables.collectives) {
    const lks_collectives& c = *tables.collectives;
    LOCKSTEP_REQUIRE(LKS_EXTENSION_COLLECTIVES, c.communicator_create, c.communicator_destroy,
                     c.communicator_abort, c.request_start, c.request_test, c.request_wait,
                     c.request_destroy);
  }
  tables.foreign_memory = extension<lks_foreign_memory>(plugin, LKS_EXTENSION_FOREIGN_MEMORY);
  if (tables.foreign_memory) {
    const lks_foreign_memory& f = *tables.foreign_memory;
    LOCKSTEP_REQUIRE(LKS_EXTENSION_FOREIGN_MEMORY, f.wrap, f.unwrap);
  }
  tables.native = extension<lks_native>(plugin, LKS_EXTENSION_NATIVE);
  if (tables.native) {
    const lks_native& n = *tables.native;
    LOCKSTEP_REQUIRE(LKS_EXTENSION_NATIVE, n.api, n.address, n.run, n.stream_wrap);
  }
  tables.health = extension<lks_health>(plugin, LKS_EXTENSION_HEALTH);
  if (tables.health) {
    const lks_health& h = *tables.health;
    LOCKSTEP_REQUIRE(LKS_EXTENSION_HEALTH, h.read);
  }
  return tables;
}

}  // namespace lockstep::detail
