#include "settings/current.hpp"

#include <fmt/format.h>

#include <lockstep/detail/logger.hpp>
#include <lockstep/os/processors.hpp>

namespace lockstep::detail {

std::map<std::string, Setting> current_settings() {
  const Config config({});
  const Settings settings = config.settings();
  const int ranks = settings.placement.local_size;
  std::map<std::string, Setting> all{
      {"backend", {settings.backend, "default", SettingKind::text}},
      {"device", {"", "default", SettingKind::number}},
      {"plugin_path", {"", "default", SettingKind::text}},
      {"threads",
       {std::to_string(os::ProcessorBudget::of_this_process().threads(ranks, ranks)), "default",
        SettingKind::number}},
      {"seed", {std::to_string(settings.seed), "default", SettingKind::number}},
      {"timeout", {fmt::format("{}", settings.timeout.count()), "default", SettingKind::number}},
      {"transport", {"auto", "default", SettingKind::text}},
      {"trace", {"", "default", SettingKind::text}},
      {"record", {"", "default", SettingKind::text}},
      {"audit", {"0", "default", SettingKind::number}},
      {"address", {"", "default", SettingKind::text}},
      {"interface", {"", "default", SettingKind::text}},
      {"log_level", {"info", "default", SettingKind::text}}};
  for (auto& [key, setting] : all) {
    if (const auto value = config.find(key)) setting = kernel_setting(*value);
  }
  for (const Value& stored : config.stored()) {
    const Value value = config.find(stored.key).value_or(stored);
    if (stored.key.find('.') != std::string::npos &&
        !stored.key.starts_with(settings.backend + "."))
      all[value.key] = {value.text, value.source, SettingKind::text};
  }
  std::vector<std::string> keys;
  const auto plugins = installed_plugins(config);
  if (const auto found = plugins.find(settings.backend); found != plugins.end()) {
    for (const auto& [key, option] : options_of(settings.backend, found->second.path)) {
      keys.push_back(key);
      all[key] = option_setting(config.find(key).value_or(Value{key, option.fallback, "default"}),
                                option.type);
    }
  } else if (settings.backend != "auto") {
    log(settings, LogLevel::warning,
        fmt::format("no backend named \"{}\" is installed", settings.backend));
  }
  warn_of_unknown_keys(config, settings, plugins.contains(settings.backend) ? &keys : nullptr);
  return all;
}

std::map<std::string, PluginFile> installed_plugins() {
  const Config config({});
  for (const std::string& folder : search_folders(config)) {
    if (std::error_code ignored; !std::filesystem::is_directory(folder, ignored))
      log({}, LogLevel::warning, fmt::format("plugin_path has {}, which is no folder", folder));
  }
  return installed_plugins(config);
}

Choice chosen_backend() {
  const Config config({});
  Choice choice{config.settings().backend, {}};
  std::string passed_over;
  if (choice.backend == "auto") choice.backend = first_accelerator(config, passed_over);
  if (const auto device = config.find("device"))
    choice.device = static_cast<int>(device->integer(0, INT32_MAX));
  return choice;
}

}  // namespace lockstep::detail
