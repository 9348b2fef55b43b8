// Settings and plugins as they are before any Env starts. It may change at any time.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/detail/tables.hpp>
#include <lockstep/settings.hpp>

namespace lockstep::detail {

[[nodiscard]] std::string trimmed(std::string_view text);
[[nodiscard]] std::string lower_case(std::string text);

// ` Did you mean "cuda"?` for the nearest of the names, or nothing if none is near.
[[nodiscard]] std::string did_you_mean(std::string_view given,
                                       const std::vector<std::string>& names);

// Trimmed, and empty if it is not set.
[[nodiscard]] std::string variable(const char* name);

// The first of these whose variables are there counts.
enum class Launcher : std::uint8_t { lockstep, torchrun, open_mpi, mpich, slurm, none };
[[nodiscard]] Launcher read_launcher();
[[nodiscard]] Placement read_placement();

// Those of an Env with no options, before it has chosen a device.
[[nodiscard]] Settings read_settings();

struct Endpoint {
  std::string host;
  int port = 0;

  [[nodiscard]] std::string text() const;
};

// HOST:PORT, with an IPv6 address in brackets.
[[nodiscard]] std::optional<Endpoint> parse_endpoint(std::string_view text);

// The file of the active conda environment, unless there is none or `as_default`. Empty if the user
// has no config folder.
[[nodiscard]] std::filesystem::path user_config_file(bool as_default);

// As UTF-8, and checked to be a JSON object, which may have comments. Nothing if it does not exist.
[[nodiscard]] std::optional<std::string> read_config_text(const std::filesystem::path& file);

enum class SettingKind : std::uint8_t { text, number, flag };

struct Setting {
  std::string value;  // Empty for a default that is no single value.
  std::string source;
  SettingKind kind;
};

// What an Env would be given, with the options of its backend and any that a file sets.
[[nodiscard]] std::map<std::string, Setting> current_settings();

// The value in its usual form. Throws ErrorCode::invalid_setting unless an Env would take it.
[[nodiscard]] Setting checked_setting(const std::string& key, const std::string& value);

// Throws ErrorCode::invalid_setting unless it is one of the kernel's.
void check_setting_exists(const std::string& key);

// The variable or file that a key's value comes from, if any does.
[[nodiscard]] std::optional<std::string> source_of(const std::string& key);

// What an Env would use, with "auto" resolved.
struct Choice {
  std::string backend;
  std::optional<int> device;
};
[[nodiscard]] Choice chosen_backend();

// Where the host's sys and dev folders are: LOCKSTEP_HOST_ROOT, or /.
[[nodiscard]] std::filesystem::path host_root();

// Nothing if Linux knows of none, or the address is empty.
[[nodiscard]] std::optional<int> numa_node_at(const std::string& pci_address);

struct PluginFile {
  std::filesystem::path path;
  std::vector<std::filesystem::path> shadowed;  // Of the same name, in later folders.
};

// It warns of a folder in `plugin_path` that does not exist.
[[nodiscard]] std::map<std::string, PluginFile> installed_plugins();

// The NAME in a plugin file's name.
[[nodiscard]] std::string backend_in(const std::filesystem::path& file);

// Throws ErrorCode::invalid_setting, with the installed ones, if there is none of this name.
[[nodiscard]] std::filesystem::path plugin_named(const std::string& name);

// A plugin that is loaded into this process, and a host for it that has no Env: it logs plainly and
// runs loops on the caller. The options and the device follow the settings.
class BarePlugin {
 public:
  explicit BarePlugin(const std::filesystem::path& file);
  BarePlugin(const BarePlugin&) = delete;
  BarePlugin& operator=(const BarePlugin&) = delete;

  Tables tables;
  lks_host host{};
  int device = 0;

 private:
  std::map<std::string, std::string, std::less<>> options_;
};

enum class WrongSettings : std::uint8_t { are_reported, are_thrown };

// Loads the plugin in a child process, with a deadline, and describes it as a JSON object.
// docs/plugins.md has its members.
[[nodiscard]] std::string probe_plugin(const std::filesystem::path& file,
                                       WrongSettings wrong = WrongSettings::are_reported);

}  // namespace lockstep::detail
