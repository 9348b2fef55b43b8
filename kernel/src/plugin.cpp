#include "plugin.hpp"

#include <boost/dll/shared_library.hpp>
#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <limits>
#include <vector>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

template <class Table>
Table copy_of(const Table& table) {
  Table copy{};
  std::memcpy(&copy, &table, std::min<std::size_t>(table.struct_size, sizeof(Table)));
  return copy;
}

// The first required entry that is null, or null.
const char* missing_entry(const lks_backend& table) {
#define LOCKSTEP_ENTRY(name) std::pair(#name, table.name != nullptr)
  for (const auto& [name, present] :
       {LOCKSTEP_ENTRY(device_count), LOCKSTEP_ENTRY(device_describe), LOCKSTEP_ENTRY(device_open),
        LOCKSTEP_ENTRY(device_close), LOCKSTEP_ENTRY(memory_allocate), LOCKSTEP_ENTRY(memory_free),
        LOCKSTEP_ENTRY(memory_address), LOCKSTEP_ENTRY(staging_allocate),
        LOCKSTEP_ENTRY(staging_free), LOCKSTEP_ENTRY(stream_create), LOCKSTEP_ENTRY(stream_destroy),
        LOCKSTEP_ENTRY(upload), LOCKSTEP_ENTRY(download), LOCKSTEP_ENTRY(copy),
        LOCKSTEP_ENTRY(event_create), LOCKSTEP_ENTRY(event_destroy), LOCKSTEP_ENTRY(stream_record),
        LOCKSTEP_ENTRY(stream_wait), LOCKSTEP_ENTRY(event_query)}) {
    if (!present) return name;
  }
#undef LOCKSTEP_ENTRY
  return nullptr;
}

// What the loader would report in a misleading way, or crash on. Null if it is none of that.
const char* flaw_of_file(const fs::path& path) {
  ElfW(Ehdr) header{};
  ElfW(Ehdr) own{};
  Dl_info kernel{};
  std::error_code unreadable;
  const std::uintmax_t size = fs::file_size(path, unreadable);
  std::ifstream file(path, std::ios::binary);
  if (unreadable || !file || dladdr(&kOptionTypes, &kernel) == 0) return nullptr;
  std::memcpy(&own, kernel.dli_fbase, sizeof(own));
  file.read(reinterpret_cast<char*>(&header), sizeof(header));
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return "it is not a shared library";
  if (header.e_machine != own.e_machine || header.e_ident[EI_CLASS] != own.e_ident[EI_CLASS])
    return "it was built for another architecture";
  return !file || header.e_shoff > size ? "it is truncated" : nullptr;
}

}  // namespace

std::string checked_option(const Value& value, int type) {
  using Limits = std::numeric_limits<std::int64_t>;
  switch (type) {
    case LKS_OPTION_INTEGER: return fmt::to_string(value.integer(Limits::min(), Limits::max()));
    case LKS_OPTION_REAL: return fmt::to_string(value.real());
    case LKS_OPTION_FLAG: return fmt::to_string(value.flag());
    default: return value.text;
  }
}

Plugin Plugin::load(const fs::path& path) {
  const auto broken = [&](std::string_view cause) {
    return Error(ErrorCode::failed,
                 fmt::format("cannot load the plugin {}: {}", path.string(), cause));
  };
  if (const char* flaw = flaw_of_file(path)) throw broken(flaw);
  namespace mode = boost::dll::load_mode;
  boost::dll::fs::error_code failure;
  const boost::dll::shared_library library(
      fs::absolute(path), failure,
      mode::rtld_now | mode::rtld_local | static_cast<mode::type>(RTLD_NODELETE));
  if (failure) {
    const char* cause = dlerror();
    throw broken(cause != nullptr ? cause : failure.message());
  }
  if (!library.has(LKS_PLUGIN_ENTRY)) throw broken("it does not export " LKS_PLUGIN_ENTRY);
  const lks_plugin* given = library.get<const lks_plugin*()>(LKS_PLUGIN_ENTRY)();
  if (given == nullptr) throw broken(LKS_PLUGIN_ENTRY " returned null");

  Plugin plugin{.path = path, .descriptor = copy_of(*given)};
  const lks_plugin& descriptor = plugin.descriptor;
  if (descriptor.abi_major == 0 || descriptor.abi_major > LKS_ABI_MAJOR) {
    throw broken(
        fmt::format("it needs version {} of the plugin ABI, and this Lockstep has version {}",
                    descriptor.abi_major, LKS_ABI_MAJOR));
  }
  if (descriptor.name == nullptr) throw broken("its descriptor has no name");
  if (descriptor.backend == nullptr) throw broken("its descriptor has no backend table");
  plugin.backend = copy_of(*descriptor.backend);
  if (const char* missing = missing_entry(plugin.backend)) {
    throw broken(fmt::format("its backend table lacks {}", missing));
  }
  return plugin;
}

std::map<std::string, std::string, std::less<>> Plugin::options(const Config& config) const {
  const std::string prefix = lower_case(descriptor.name) + ".";
  std::map<std::string, std::string, std::less<>> values;
  std::vector<std::string> keys;
  for (const lks_option& option : declared_options()) {
    const std::string& key = keys.emplace_back(prefix + option.name);
    const Value fallback{key, option.default_value != nullptr ? option.default_value : "",
                         "the plugin"};
    values[option.name] = checked_option(config.find(key).value_or(fallback), option.type);
  }
  for (const std::string& key : config.keys_under(prefix)) {
    if (std::ranges::find(keys, key) != keys.end()) continue;
    throw Error(ErrorCode::invalid_setting,
                fmt::format("the {} backend has no option \"{}\".{}", descriptor.name, key,
                            did_you_mean(key, keys)));
  }
  return values;
}

std::vector<lks_option> Plugin::declared_options() const {
  std::vector<lks_option> declared;
  for (const auto* next = descriptor.options; next != nullptr && *next != nullptr; ++next)
    declared.push_back(copy_of(**next));
  return declared;
}

const void* Plugin::extension(const char* name, std::size_t size) const {
  const void* table = descriptor.extension != nullptr ? descriptor.extension(name) : nullptr;
  return table != nullptr && *static_cast<const std::uint32_t*>(table) >= size ? table : nullptr;
}

}  // namespace lockstep::detail
