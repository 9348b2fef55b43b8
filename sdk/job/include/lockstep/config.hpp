// Changes the user's config files, for later Envs. docs/settings.md says which files those are.
//
// Thread safety: one call at a time for a file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace lockstep {

enum class ConfigFile : std::uint8_t {
  active,   // That of the active conda environment or, outside conda, default.json.
  fallback  // default.json.
};

// Both return the file. Only rank 0 writes it: atomically, and with its other keys kept. The others
// do not wait for that. Saving a wrong key or value is ErrorCode::invalid_setting on every rank.
std::filesystem::path save_setting(const std::string& key, const std::string& value,
                                   ConfigFile which = ConfigFile::active);
std::filesystem::path forget_setting(const std::string& key, ConfigFile which = ConfigFile::active);

}  // namespace lockstep
