// Checks settings without starting an Env. It may change at any time.
#pragma once

#include <lockstep/detail/config.hpp>

namespace lockstep::detail {

enum class SettingKind : std::uint8_t { text, number, flag };

struct Setting {
  std::string value;  // Empty for a default that is no single value.
  std::string source;
  SettingKind kind;
};

struct DeclaredOption {
  int type;
  std::string fallback;
};

// A plugin's options by their keys. It is probed, so that a broken one cannot take the caller down.
[[nodiscard]] std::map<std::string, DeclaredOption> options_of(const std::string& backend,
                                                               const std::filesystem::path& file);

// Each gives the value in its usual form, and throws ErrorCode::invalid_setting unless an Env would
// take it.
[[nodiscard]] Setting kernel_setting(const Value& value);
[[nodiscard]] Setting option_setting(const Value& value, int type);
[[nodiscard]] Setting checked_setting(const std::string& key, const std::string& value);

}  // namespace lockstep::detail
