#include <fcntl.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>
#include <optional>
#include <sstream>

#include <lockstep/config.hpp>
#include <lockstep/detail/checked_setting.hpp>
#include <lockstep/error.hpp>
#include <lockstep/os/text.hpp>
#include <lockstep/os/user_files.hpp>

#include "files/atomic_file.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

void warn(const std::string& message) {
  std::fprintf(stderr, "lockstep: warning: %s\n", message.c_str());
}

std::string usual_form(const std::string& key) { return os::lower_case(os::trimmed(key)); }

fs::path file_of(ConfigFile which) {
  fs::path file = os::user_config_file(which == ConfigFile::fallback);
  if (!file.empty()) return file;
  throw Error(ErrorCode::invalid_setting,
              "there is no config folder: set HOME or XDG_CONFIG_HOME to an absolute path");
}

// Makes those who change files in one folder take turns, where its file system can.
class Turn {
 public:
  explicit Turn(const fs::path& folder) {
    std::error_code failure;
    fs::create_directories(folder, failure);
    if (failure)
      throw Error(ErrorCode::bad_file,
                  fmt::format("cannot make {}: {}", folder.string(), failure.message()));
    descriptor_ = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor_ >= 0) flock(descriptor_, LOCK_EX);
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    if (descriptor_ >= 0) close(descriptor_);
  }

 private:
  int descriptor_ = -1;
};

void replace(const fs::path& path, const std::string& text) {
  detail::AtomicFile file(path);
  file.write(std::as_bytes(std::span(text)));
  file.commit();
}

// Removes the key however it is spelled or grouped. Returns whether it was there.
bool remove_key(Json& settings, const std::string& key) {
  const Json before = settings;
  for (const auto& [name, value] : before.items()) {
    if (usual_form(name) == key) {
      settings.erase(name);
    } else if (value.is_object()) {
      for (const auto& option : value.items()) {
        if (usual_form(name) + "." + usual_form(option.key()) == key)
          settings[name].erase(option.key());
      }
    }
  }
  return settings != before;
}

// Returns false if there was nothing to remove.
bool change(const fs::path& file, const std::string& key, const std::optional<Json>& value) {
  if (!value && !detail::read_config_text(file)) return false;
  const Turn lock(file.parent_path());
  const std::string text = detail::read_config_text(file).value_or("{}");
  Json settings = Json::parse(text, nullptr, true, true);
  if (!remove_key(settings, key) && !value) return false;
  if (value) settings[key] = *value;
  std::string changed;
  try {
    changed = settings.dump(2) + "\n";
  } catch (const Json::type_error&) {
    throw Error(ErrorCode::invalid_setting, fmt::format("the value of {} is not UTF-8", key));
  }
  if (!Json::accept(text)) {
    const std::string kept = file.string() + ".bak";
    replace(kept, text);
    warn(fmt::format("comments cannot be kept, so the earlier file is now {}", kept));
  }
  replace(file, changed);
  return true;
}

// A folder is given relative to where the user is, but read relative to the file.
std::string with_absolute_folders(const std::string& path) {
  std::string result;
  std::istringstream folders(path);
  for (std::string folder; std::getline(folders, folder, ':');) {
    folder = os::trimmed(folder);
    if (folder.empty()) continue;
    const bool is_at_home = folder == "~" || folder.starts_with("~/");
    result.append(result.empty() ? "" : ":")
        .append(is_at_home ? folder : fs::absolute(folder).lexically_normal().string());
  }
  return result;
}

}  // namespace

fs::path save_setting(const std::string& key, const std::string& value, ConfigFile which) {
  const std::string name = usual_form(key);
  const detail::Setting setting =
      detail::checked_setting(name, name == "plugin_path" ? with_absolute_folders(value) : value);
  fs::path file = file_of(which);
  if (detail::read_placement().rank != 0) return file;
  change(
      file, name,
      setting.kind == detail::SettingKind::text ? Json(setting.value) : Json::parse(setting.value));
  try {
    if (const auto found = detail::Config({}).find(name); found && found->source != file.string())
      warn(fmt::format("{} is also set by {}, which hides the saved value", name, found->source));
  } catch (const Error& error) {
    warn(fmt::format("{} is saved, but {}", name, error.what()));
  }
  return file;
}

fs::path forget_setting(const std::string& key, ConfigFile which) {
  fs::path file = file_of(which);
  const std::string name = usual_form(key);
  if (detail::read_placement().rank == 0 && !change(file, name, std::nullopt) &&
      name.find('.') == std::string::npos && !detail::is_kernel_setting(name))
    std::ignore = detail::checked_setting(name, "any");  // It names the nearest one.
  return file;
}

}  // namespace lockstep
