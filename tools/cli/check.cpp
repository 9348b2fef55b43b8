// `lockstep check`.
#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <map>
#include <set>

#include <lockstep/detail/plugins.hpp>

#include "check/suite.hpp"
#include "check/verdict.hpp"
#include "commands.hpp"

namespace lockstep::cli {
namespace {

void print_line(const check::Result& result) {
  const bool has_failed = result.status == check::kFail;
  if (has_failed && !result.reason.starts_with("not run")) {
    fmt::print("{:15}{}\n{:17}rule: {}\n{:17}but:  {}\n", "FAIL", result.name, "", result.rule, "",
               result.reason);
  } else {
    fmt::print("{:15}{}{}{}\n", has_failed ? "fail" : result.status, result.name,
               result.reason.empty() ? "" : ": ", result.reason);
  }
  std::fflush(stdout);
}

int check_plugin(const check::SuiteOptions& options, bool as_json) {
  auto results = nlohmann::ordered_json::array();
  std::map<std::string_view, int> counts{
      {check::kPass, 0}, {check::kFail, 0}, {check::kNotSupported, 0}};
  bool can_train = true;
  std::set<std::string> not_tried;
  if (!options.only.empty()) not_tried.emplace("the checks that --only leaves out");
  check::run_suite(options, [&](const check::Result& result) {
    ++counts.at(result.status);
    can_train = can_train && !result.reason.ends_with("which training needs");
    if (!result.not_tried.empty()) not_tried.insert(result.not_tried);
    results.push_back({{"name", result.name},
                       {"rule", result.rule},
                       {"status", result.status},
                       {"reason", result.reason}});
    if (!as_json) print_line(result);
  });
  if (as_json) {
    const nlohmann::ordered_json all{{"name", detail::backend_in(options.file)},
                                     {"path", options.file.string()},
                                     {"passed", counts[check::kFail] == 0},
                                     {"not_tried", not_tried},
                                     {"checks", results}};
    fmt::print("{}\n", all.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
  } else {
    fmt::print("{}: {} passed, {} failed, {} not supported{}{}{}\n",
               detail::backend_in(options.file), counts[check::kPass], counts[check::kFail],
               counts[check::kNotSupported], can_train ? "" : ". It lacks part of the core set",
               not_tried.empty() ? "" : ". Not tried: ", fmt::join(not_tried, "; "));
  }
  return counts[check::kFail] == 0 ? 0 : 1;
}

}  // namespace

void add_check_command(CLI::App& app, int& status) {
  struct Arguments {
    std::string plugin;
    std::string here;
    check::SuiteOptions options;
    bool as_json = false;
  };
  const auto given = std::make_shared<Arguments>();
  CLI::App& command = *app.add_subcommand("check", "Run the conformance checks on one backend");
  command.add_option("PLUGIN", given->plugin, "Its name, or its file")->required();
  command.add_flag("--json", given->as_json, "As JSON");
  command
      .add_option("--only", given->options.only,
                  "Just the checks that start with this, and those that they need")
      ->type_name("PREFIX");
  command
      .add_option("--ranks", given->options.ranks,
                  "For collectives, and at most one on each accelerator (3)")
      ->type_name("N")
      ->check(CLI::Range(1, 14));
  command.add_option("--timeout", given->options.timeout, "When one check counts as hung (60)")
      ->type_name("SECONDS")
      ->check(CLI::Range(1, 1'000'000));
  command
      .add_option("--here", given->here, "Run one check in this very process, as under a debugger")
      ->type_name("CHECK")
      ->excludes("--json");
  command.callback([given, &status] {
    given->options.file = plugin_file(given->plugin);
    status = given->here.empty() ? check_plugin(given->options, given->as_json)
                                 : check::run_here(given->options, given->here);
  });
}

}  // namespace lockstep::cli
