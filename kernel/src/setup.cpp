// Shows and checks settings without starting an Env.
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include <lockstep/detail/setup.hpp>
#include <lockstep/plugin/abi.h>

#include "config.hpp"
#include "logger.hpp"
#include "plugin.hpp"
#include "plugin_search.hpp"
#include "processors.hpp"

namespace lockstep::detail {
namespace {

struct Declared {
  int type;
  std::string fallback;
};

// A plugin's options by their keys. It is probed, so that a broken one cannot take the caller down.
std::map<std::string, Declared> options_of(const std::string& backend,
                                           const std::filesystem::path& file) {
  std::map<std::string, Declared> options;
  for (const auto& option :
       nlohmann::json::parse(probe_plugin(file)).value("options", nlohmann::json::array())) {
    const auto* type = std::ranges::find(kOptionTypes, option.at("type").get<std::string>());
    options[backend + "." + option.at("name").get<std::string>()] = {
        static_cast<int>(type - kOptionTypes.begin()), option.at("default")};
  }
  return options;
}

Setting option_setting(const Value& value, int type) {
  const SettingKind kind = type == LKS_OPTION_INTEGER || type == LKS_OPTION_REAL
                               ? SettingKind::number
                               : SettingKind::text;
  return {checked_option(value, type), value.source,
          type == LKS_OPTION_FLAG ? SettingKind::flag : kind};
}

Setting kernel_setting(const Value& value) {
  const auto number = [&](auto amount) {
    return Setting{fmt::format("{}", amount), value.source, SettingKind::number};
  };
  if (value.key == "device") return number(value.integer(0, INT32_MAX));
  if (value.key == "threads") return number(value.integer(1, kMostThreads));
  if (value.key == "seed") return number(value.natural());
  if (value.key == "timeout") return number(value.seconds());
  if (value.key == "log_level") static_cast<void>(value.log_level());
  if (value.key == "transport") static_cast<void>(value.transport());
  if (value.key == "address") return {value.address(), value.source, SettingKind::text};
  const bool keeps_case =
      value.key == "plugin_path" || value.key == "interface" || value.key == "trace";
  return {keeps_case ? value.text : value.word(), value.source, SettingKind::text};
}

}  // namespace

std::map<std::string, Setting> current_settings() {
  const Config config({});
  const Settings settings = config.settings();
  const int ranks = settings.placement.local_size;
  std::map<std::string, Setting> all{
      {"backend", {settings.backend, "default", SettingKind::text}},
      {"device", {"", "default", SettingKind::number}},
      {"plugin_path", {"", "default", SettingKind::text}},
      {"threads",
       {std::to_string(ProcessorBudget::of_this_process().threads(ranks, ranks)), "default",
        SettingKind::number}},
      {"seed", {std::to_string(settings.seed), "default", SettingKind::number}},
      {"timeout", {fmt::format("{}", settings.timeout.count()), "default", SettingKind::number}},
      {"transport", {"auto", "default", SettingKind::text}},
      {"trace", {"", "default", SettingKind::text}},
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
  config.warn_of_unknown_keys(settings, plugins.contains(settings.backend) ? &keys : nullptr);
  return all;
}

Setting checked_setting(const std::string& key, const std::string& value) {
  const Value given{key, trimmed(value), ""};
  if (given.text.empty()) throw given.wrong("a value. To remove it, unset it");
  if (key == "backend" && given.word() != "auto") static_cast<void>(plugin_named(given.text));
  if (is_kernel_setting(key)) return kernel_setting(given);

  std::vector<std::string> known(kKernelSettings.begin(), kKernelSettings.end());
  if (const std::size_t dot = key.find('.'); dot != std::string::npos) {
    const std::string backend = key.substr(0, dot);
    for (const auto& [option, declared] : options_of(backend, plugin_named(backend))) {
      if (option == key) return option_setting(given, declared.type);
      known.push_back(option);
    }
  }
  throw Error(ErrorCode::invalid_setting,
              fmt::format("there is no setting \"{}\".{}", key, did_you_mean(key, known)));
}

void check_setting_exists(const std::string& key) {
  if (!is_kernel_setting(key)) std::ignore = checked_setting(key, "any");
}

std::optional<std::string> source_of(const std::string& key) {
  const auto value = Config({}).find(key);
  return value ? std::optional(value->source) : std::nullopt;
}

}  // namespace lockstep::detail
