// `lockstep plugins` and `lockstep inspect`.
#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <future>
#include <memory>

#include <lockstep/error.hpp>

#include "commands.hpp"
#include "settings/current.hpp"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;
using OrderedJson = nlohmann::ordered_json;

OrderedJson probed(const std::string& name, const fs::path& file, detail::WrongSettings wrong) {
  OrderedJson plugin{{"name", name}, {"path", file.string()}};
  plugin.update(OrderedJson::parse(detail::probe_plugin(file, wrong)));
  return plugin;
}

void print_json(const OrderedJson& value) {
  fmt::print("{}\n", value.dump(2, ' ', false, OrderedJson::error_handler_t::replace));
}

// A string as it is, and a list with commas.
std::string text(const OrderedJson& value) {
  if (!value.is_array()) return value.is_string() ? value.get<std::string>() : value.dump();
  return value.empty() ? "none"
                       : fmt::to_string(fmt::join(value.get<std::vector<std::string>>(), ", "));
}

void list(bool as_json) {
  const auto installed = detail::installed_plugins();
  std::map<std::string, std::future<OrderedJson>>
      probes;  // At once, since each may use up its deadline.
  for (const auto& [name, file] : installed)
    probes[name] = std::async(std::launch::async, probed, name, file.path,
                              detail::WrongSettings::are_reported);

  OrderedJson all = OrderedJson::array();
  std::size_t width = 0;
  for (const auto& [name, file] : installed) {
    const OrderedJson plugin = probes.at(name).get();
    OrderedJson& entry = all.emplace_back();
    for (const char* key : {"name", "path", "status", "reason"}) entry[key] = plugin.at(key);
    entry["shadowed"] = std::vector<std::string>(file.shadowed.begin(), file.shadowed.end());
    width = std::max(width, name.size());
  }
  if (as_json) return print_json(all);
  for (const OrderedJson& plugin : all) {
    fmt::print("{:{}}  {:9}  {}\n", text(plugin["name"]), width, text(plugin["status"]),
               text(plugin["path"]));
    if (!text(plugin["reason"]).empty())
      fmt::print("{:{}}  {}\n", "", width, text(plugin["reason"]));
    for (const OrderedJson& file : plugin["shadowed"])
      fmt::print("{:{}}  shadows {}\n", "", width, text(file));
  }
}

void print_device(std::size_t index, const OrderedJson& device) {
  fmt::print("  {}  {}, {:.1f} GiB", index, text(device["name"]),
             device["memory_bytes"].get<double>() / (1U << 30U));
  if (!device["pci_address"].is_null()) fmt::print(", at {}", text(device["pci_address"]));
  fmt::print(", {}, {} streams\n",
             device["numa_node"].is_null() ? "no single NUMA node"
                                           : "NUMA node " + text(device["numa_node"]),
             device["asynchronous"] == true ? "asynchronous" : "synchronous");
}

void print_description(const OrderedJson& plugin) {
  for (const char* key : {"name", "path", "status", "reason", "description", "version", "abi",
                          "streams", "extensions", "collectives"}) {
    if (plugin.contains(key) && !text(plugin[key]).empty())
      fmt::print("{:13}{}\n", key, text(plugin[key]));
  }
  const auto section = [&](const char* key) {
    const OrderedJson items = plugin.value(key, OrderedJson::array());
    if (plugin.contains(key)) fmt::print(fmt::runtime(items.empty() ? "{:13}none\n" : "{}\n"), key);
    return items;
  };
  for (std::size_t index = 0; const OrderedJson& device : section("devices"))
    print_device(index++, device);
  for (const OrderedJson& option : section("options")) {
    fmt::print("  {}.{} ({}, default \"{}\")  {}\n", text(plugin["name"]), text(option["name"]),
               text(option["type"]), text(option["default"]), text(option["help"]));
  }
  for (const OrderedJson& operation : section("operations")) {
    fmt::print("  {}({})  {}\n", text(operation["name"]), text(operation["signature"]),
               text(operation["types"]));
  }
}

int inspect(const std::string& given, bool as_json) {
  const fs::path file = plugin_file(given);
  const OrderedJson plugin =
      probed(detail::backend_in(file), file, detail::WrongSettings::are_thrown);
  (as_json ? print_json : print_description)(plugin);
  return plugin["status"] == "broken" ? 1 : 0;
}

}  // namespace

fs::path plugin_file(const std::string& given) {
  const bool is_file = given.find('/') != std::string::npos || given.ends_with(".so");
  fs::path file = is_file ? fs::absolute(given) : detail::plugin_named(given, detail::Config({}));
  if (std::error_code ignored; !fs::exists(file, ignored))
    throw Error(ErrorCode::invalid_setting, "there is no file " + file.string());
  return file;
}

void add_plugin_commands(CLI::App& app, int& status) {
  struct Arguments {
    std::string plugin;
    bool as_json = false;
  };
  const auto given = std::make_shared<Arguments>();
  CLI::App& listing =
      *app.add_subcommand("plugins", "List the backends, and whether each is ready");
  CLI::App& inspecting = *app.add_subcommand("inspect", "Describe one backend");
  inspecting.add_option("PLUGIN", given->plugin, "Its name, or its file")->required();
  for (CLI::App* command : {&listing, &inspecting})
    command->add_flag("--json", given->as_json, "As JSON");
  listing.callback([given] { list(given->as_json); });
  inspecting.callback([given, &status] { status = inspect(given->plugin, given->as_json); });
}

}  // namespace lockstep::cli
