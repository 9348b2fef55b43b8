// `lockstep config show`, `set` and `unset`.
#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <memory>

#include <lockstep/config.hpp>

#include "commands.hpp"
#include "settings/current.hpp"

namespace lockstep::cli {
namespace {

using Json = nlohmann::json;

void show(bool as_json) {
  const auto settings = detail::current_settings();
  if (!as_json) {
    std::size_t keys = 0;
    std::size_t values = 0;
    for (const auto& [key, setting] : settings) {
      keys = std::max(keys, key.size());
      values = std::max(values, setting.value.size());
    }
    for (const auto& [key, setting] : settings) {
      fmt::print("{:{}}  {:{}}  {}\n", key, keys, setting.value.empty() ? "-" : setting.value,
                 values, setting.source);
    }
    return;
  }
  Json all;
  for (const auto& [key, setting] : settings) {
    const bool is_text = setting.kind == detail::SettingKind::text;
    all[key] = {{"value", setting.value.empty() ? Json()
                          : is_text             ? Json(setting.value)
                                                : Json::parse(setting.value)},
                {"source", setting.source}};
  }
  fmt::print("{}\n", all.dump(2, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

void add_config_command(CLI::App& app) {
  struct Arguments {
    std::string key;
    std::string value;
    bool as_default = false;
    bool as_json = false;

    [[nodiscard]] ConfigFile file() const {
      return as_default ? ConfigFile::fallback : ConfigFile::active;
    }
  };
  const auto given = std::make_shared<Arguments>();
  CLI::App& config = *app.add_subcommand("config", "Show or save settings")->require_subcommand(1);

  CLI::App& showing =
      *config.add_subcommand("show", "Give each setting's value, and where it came from");
  showing.add_flag("--json", given->as_json, "As JSON");
  showing.callback([given] { show(given->as_json); });

  CLI::App& setting =
      *config.add_subcommand("set", "Save a setting for the active conda environment");
  CLI::App& unsetting = *config.add_subcommand("unset", "Remove a saved setting");
  for (CLI::App* command : {&setting, &unsetting}) {
    command->add_option("KEY", given->key, "Such as backend, or cuda.tf32")->required();
    command->add_flag("--default", given->as_default, "In default.json, as outside conda");
  }
  setting.add_option("VALUE", given->value)->required();
  setting.callback([given] {
    if (detail::read_placement().rank != 0) return fmt::print("only rank 0 saves settings\n");
    fmt::print("{} is saved in {}\n", given->key,
               save_setting(given->key, given->value, given->file()).string());
  });
  unsetting.callback([given] {
    fmt::print("{} is not set in {}\n", given->key,
               forget_setting(given->key, given->file()).string());
  });
}

}  // namespace lockstep::cli
