#include "plugin.hpp"

#include <boost/dll/shared_library.hpp>
#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <sstream>
#include <vector>

#include "spelling.hpp"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "liblockstep_";
constexpr std::string_view kSuffix = ".so";

// Read while the library loads, since the loader may know it by a relative path and the program
// may change its folder later.
const fs::path kInstalledFolder = []() noexcept {
  Dl_info library{};
  std::error_code ignored;
  if (dladdr(&kPrefix, &library) == 0) return fs::path();
  return fs::canonical(library.dli_fname, ignored).parent_path() / "lockstep";
}();

std::vector<fs::path> search_folders(const Config& config) {
  std::vector<fs::path> folders;
  const auto path = config.find("plugin_path");
  std::istringstream entries(path ? path->text : "");
  for (std::string entry; std::getline(entries, entry, ':');) {
    if (!entry.empty()) folders.push_back(fs::absolute(entry));
  }
  if (kInstalledFolder.is_absolute()) folders.push_back(kInstalledFolder);
  return folders;
}

// Each name, with the file that comes first.
std::map<std::string, fs::path> list_plugins(const std::vector<fs::path>& folders) {
  std::map<std::string, fs::path> found;
  for (const fs::path& folder : folders) {
    std::error_code unreadable;
    for (const auto& entry : fs::directory_iterator(folder, unreadable)) {
      const std::string file = entry.path().filename();
      if (!file.starts_with(kPrefix) || !file.ends_with(kSuffix)) continue;
      found.emplace(
          lower_case(file.substr(kPrefix.size(), file.size() - kPrefix.size() - kSuffix.size())),
          entry.path());
    }
  }
  return found;
}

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

std::string checked_text(const Value& value, int type) {
  using Limits = std::numeric_limits<std::int64_t>;
  switch (type) {
    case LKS_OPTION_INTEGER: return fmt::to_string(value.integer(Limits::min(), Limits::max()));
    case LKS_OPTION_REAL: return fmt::to_string(value.real());
    case LKS_OPTION_FLAG: return fmt::to_string(value.flag());
    default: return value.text;
  }
}

}  // namespace

Plugin Plugin::find(const std::string& name, const Config& config) {
  const auto folders = search_folders(config);
  const auto installed = list_plugins(folders);
  if (const auto found = installed.find(name); found != installed.end()) return load(found->second);

  std::vector<std::string> names;
  names.reserve(installed.size());
  for (const auto& [other, file] : installed) names.push_back(other);
  const auto chosen = config.find("backend");
  throw Error(
      ErrorCode::invalid_setting,
      fmt::format("no backend named \"{}\" ({}).{}\n  installed: {}\n  searched: {}", name,
                  chosen ? "set by " + chosen->source : "the default", did_you_mean(name, names),
                  names.empty() ? "none" : fmt::to_string(fmt::join(names, ", ")),
                  fmt::join(std::vector<std::string>(folders.begin(), folders.end()), ", ")));
}

Plugin Plugin::load(const fs::path& path) {
  const auto broken = [&](std::string_view cause) {
    return Error(ErrorCode::failed,
                 fmt::format("cannot load the plugin {}: {}", path.string(), cause));
  };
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
  const std::string prefix = std::string(descriptor.name) + ".";
  std::map<std::string, std::string, std::less<>> values;
  std::vector<std::string> keys;
  for (const auto* next = descriptor.options; next != nullptr && *next != nullptr; ++next) {
    const lks_option option = copy_of(**next);
    const std::string& key = keys.emplace_back(prefix + option.name);
    const Value fallback{key, option.default_value != nullptr ? option.default_value : "",
                         "the plugin"};
    values[option.name] = checked_text(config.find(key).value_or(fallback), option.type);
  }
  for (const std::string& key : config.keys_under(prefix)) {
    if (std::ranges::find(keys, key) != keys.end()) continue;
    throw Error(ErrorCode::invalid_setting,
                fmt::format("the {} backend has no option \"{}\".{}", descriptor.name, key,
                            did_you_mean(key, keys)));
  }
  return values;
}

const void* Plugin::extension(const char* name, std::size_t size) const {
  const void* table = descriptor.extension != nullptr ? descriptor.extension(name) : nullptr;
  return table != nullptr && *static_cast<const std::uint32_t*>(table) >= size ? table : nullptr;
}

}  // namespace lockstep::detail
