// Finds, probes and loads plugins. It may change at any time.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <lockstep/detail/config.hpp>
#include <lockstep/detail/tables.hpp>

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

struct PluginFile {
  std::filesystem::path path;
  std::vector<std::filesystem::path> shadowed;  // Of the same name, in later folders.
};

// Those of `plugin_path`, and then the one beside the kernel's own library.
[[nodiscard]] std::vector<std::string> search_folders(const Config& config);
[[nodiscard]] std::map<std::string, PluginFile> installed_plugins(const Config& config);

// The NAME in a plugin file's name.
[[nodiscard]] std::string backend_in(const std::filesystem::path& file);

// Throws ErrorCode::invalid_setting if there is none. `origin` says who has asked, for that error.
[[nodiscard]] std::filesystem::path plugin_named(const std::string& name, const Config& config,
                                                 std::string_view origin = "");

// The first accelerator that is ready, in the order of the names, or cpu. Says why others are not.
[[nodiscard]] std::string first_accelerator(const Config& config, std::string& passed_over);

// Replaces "auto" in the settings, and logs how the backend was chosen unless that is plain.
[[nodiscard]] std::filesystem::path choose_plugin(Settings& settings, const Config& config);

// On rank 0: of stored keys that are no setting. The backend's are judged only with its options.
void warn_of_unknown_keys(const Config& config, const Settings& settings,
                          const std::vector<std::string>* options);

enum class WrongSettings : std::uint8_t { are_reported, are_thrown };

// Loads the plugin in a child process, with a deadline, and describes it as a JSON object.
// docs/plugins.md has its members.
[[nodiscard]] std::string probe_plugin(const std::filesystem::path& file,
                                       WrongSettings wrong = WrongSettings::are_reported);

}  // namespace lockstep::detail
