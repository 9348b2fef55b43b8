// Loads a plugin, and checks its descriptor.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <lockstep/plugin/abi.h>

#include "config.hpp"

namespace lockstep::detail {

// By their numbers in the ABI.
inline constexpr std::array<std::string_view, 4> kOptionTypes{"text", "integer", "real", "flag"};

// The value in its usual form. Throws unless it has the type.
[[nodiscard]] std::string checked_option(const Value& value, int type);

// Copies of a plugin's tables, in which whatever an older plugin lacks is zero. The library itself
// stays loaded for the rest of the process: its threads and exit handlers may outlive any Env.
struct Plugin {
  std::filesystem::path path;
  lks_plugin descriptor{};
  lks_backend backend{};

  [[nodiscard]] static Plugin load(const std::filesystem::path& path);

  [[nodiscard]] std::vector<lks_option> declared_options() const;

  // The checked value of every option that the plugin declares.
  [[nodiscard]] std::map<std::string, std::string, std::less<>> options(const Config& config) const;

  // Null if there is no such table of at least this size.
  [[nodiscard]] const void* extension(const char* name, std::size_t size) const;
};

}  // namespace lockstep::detail
