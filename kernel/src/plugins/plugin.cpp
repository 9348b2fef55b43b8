#include <boost/dll/shared_library.hpp>
#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <limits>
#include <vector>

#include <lockstep/detail/plugins.hpp>
#include <lockstep/os/text.hpp>

#include "plugins/tables.hpp"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

Value default_of(const std::string& key, const lks_option& option) {
  return {key, option.default_value != nullptr ? option.default_value : "", "the plugin"};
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

  try {
    Plugin plugin{read_tables(*given), backend_in(path)};
    for (const lks_option& option : plugin.options)
      std::ignore = checked_option(default_of(option.name, option), option.type);
    return plugin;
  } catch (const Error& error) {
    throw broken(error.what());
  }
}

std::map<std::string, std::string, std::less<>> Plugin::option_values(const Config& config) const {
  const std::string prefix = name + ".";
  std::map<std::string, std::string, std::less<>> values;
  std::vector<std::string> keys;
  for (const lks_option& option : options) {
    const std::string& key = keys.emplace_back(prefix + option.name);
    values[option.name] =
        checked_option(config.find(key).value_or(default_of(key, option)), option.type);
  }
  for (const std::string& key : config.keys_under(prefix)) {
    if (std::ranges::find(keys, key) != keys.end()) continue;
    throw Error(ErrorCode::invalid_setting,
                fmt::format("the {} backend has no option \"{}\".{}", descriptor.name, key,
                            os::did_you_mean(key, keys)));
  }
  return values;
}

}  // namespace lockstep::detail
