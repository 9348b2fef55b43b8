// What an Env would be given, found without starting one.
#pragma once

#include <lockstep/detail/checked_setting.hpp>
#include <lockstep/detail/plugins.hpp>

namespace lockstep::detail {

// With the options of its backend, and any that a file sets.
[[nodiscard]] std::map<std::string, Setting> current_settings();

// With "auto" resolved.
struct Choice {
  std::string backend;
  std::optional<int> device;
};
[[nodiscard]] Choice chosen_backend();

// It warns of a folder in `plugin_path` that does not exist.
[[nodiscard]] std::map<std::string, PluginFile> installed_plugins();

}  // namespace lockstep::detail
