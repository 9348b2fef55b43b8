// Finds a plugin by name, loads it, and checks its descriptor.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <lockstep/plugin/abi.h>

#include "config.hpp"

namespace lockstep::detail {

// Copies of a plugin's tables, in which whatever an older plugin lacks is zero. The library itself
// stays loaded for the rest of the process: its threads and exit handlers may outlive any Env.
struct Plugin {
  std::filesystem::path path;
  lks_plugin descriptor{};
  lks_backend backend{};

  // Searches the `plugin_path` folders, and then the one beside the kernel's own library.
  [[nodiscard]] static Plugin find(const std::string& name, const Config& config);
  [[nodiscard]] static Plugin load(const std::filesystem::path& path);

  // The checked value of every option that the plugin declares.
  [[nodiscard]] std::map<std::string, std::string, std::less<>> options(const Config& config) const;

  // Null if there is no such table of at least this size.
  [[nodiscard]] const void* extension(const char* name, std::size_t size) const;
};

}  // namespace lockstep::detail
