// Reads the settings in one file.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace lockstep::detail {

// Each value as text, by its key in lower case. A plugin's options may be grouped in an object.
// Nothing if the file does not exist.
[[nodiscard]] std::optional<std::map<std::string, std::string>> read_config_file(
    const std::filesystem::path& file);

}  // namespace lockstep::detail
