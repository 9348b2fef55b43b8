// Loads a plugin, and checks its descriptor.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <lockstep/detail/tables.hpp>

#include "config.hpp"

namespace lockstep::detail {

// By their numbers in the ABI.
inline constexpr std::array<std::string_view, 4> kOptionTypes{"text", "integer", "real", "flag"};

// The value in its usual form. Throws unless it has the type.
[[nodiscard]] std::string checked_option(const Value& value, int type);

// The library stays loaded for the rest of the process: its threads and exit handlers may outlive
// any Env.
struct Plugin : Tables {
  std::string name;  // By its file, as users choose it and set its options.

  [[nodiscard]] static Plugin load(const std::filesystem::path& path);

  // The checked value of every option that the plugin declares.
  [[nodiscard]] std::map<std::string, std::string, std::less<>> option_values(
      const Config& config) const;
};

}  // namespace lockstep::detail
