#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include <lockstep/detail/checked_setting.hpp>
#include <lockstep/detail/plugins.hpp>
#include <lockstep/os/processors.hpp>
#include <lockstep/os/text.hpp>

namespace lockstep::detail {

std::map<std::string, DeclaredOption> options_of(const std::string& backend,
                                                 const std::filesystem::path& file) {
  std::map<std::string, DeclaredOption> options;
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
  if (value.key == "device" || value.key == "audit") return number(value.integer(0, INT32_MAX));
  if (value.key == "threads") return number(value.integer(1, os::kMostThreads));
  if (value.key == "seed") return number(value.natural());
  if (value.key == "timeout") return number(value.seconds());
  if (value.key == "log_level") static_cast<void>(value.log_level());
  if (value.key == "transport") static_cast<void>(value.transport());
  if (value.key == "address") return {value.address(), value.source, SettingKind::text};
  const bool keeps_case = value.key == "plugin_path" || value.key == "interface" ||
                          value.key == "trace" || value.key == "record";
  return {keeps_case ? value.text : value.word(), value.source, SettingKind::text};
}

Setting checked_setting(const std::string& key, const std::string& value) {
  const Value given{key, os::trimmed(value), ""};
  if (given.text.empty()) throw given.wrong("a value. To remove it, unset it");
  if (key == "backend" && given.word() != "auto")
    static_cast<void>(plugin_named(given.text, Config({})));
  if (is_kernel_setting(key)) return kernel_setting(given);

  std::vector<std::string> known(kKernelSettings.begin(), kKernelSettings.end());
  if (const std::size_t dot = key.find('.'); dot != std::string::npos) {
    const std::string backend = key.substr(0, dot);
    for (const auto& [option, declared] : options_of(backend, plugin_named(backend, Config({})))) {
      if (option == key) return option_setting(given, declared.type);
      known.push_back(option);
    }
  }
  throw Error(ErrorCode::invalid_setting,
              fmt::format("there is no setting \"{}\".{}", key, os::did_you_mean(key, known)));
}

}  // namespace lockstep::detail
