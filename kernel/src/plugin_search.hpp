// Finds the file of the backend that the settings ask for.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <lockstep/detail/setup.hpp>

#include "config.hpp"

namespace lockstep::detail {

// Those in the `plugin_path` folders, and then in the one beside the kernel's own library.
[[nodiscard]] std::map<std::string, PluginFile> installed_plugins(const Config& config);

// `origin` says who has asked, for the error.
[[nodiscard]] std::filesystem::path plugin_named(const std::string& name, const Config& config,
                                                 std::string_view origin);

// Replaces "auto" in the settings, and logs how the backend was chosen unless that is plain.
[[nodiscard]] std::filesystem::path choose_plugin(Settings& settings, const Config& config);

}  // namespace lockstep::detail
