// `lockstep doctor`.
#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "health/examination.hpp"

namespace lockstep::cli {
namespace {

// With no job, all that has happened since the host started counts.
int examine_everything(const std::string& command, bool as_json) {
  Baseline baseline{list_devices(), fresh_host()};
  std::set<std::string> all;
  for (DeviceRecord& device : baseline.devices.devices) {
    all.insert(device.identity);
    device.is_lost = false;
    device.uncorrected_errors = 0;
  }
  const Findings findings = examine(baseline, all, command);
  auto list = nlohmann::ordered_json::array();
  for (const Finding& finding : findings) {
    list.push_back({{"check", finding.check},
                    {"status", to_string(finding.status)},
                    {"detail", finding.detail}});
    if (!as_json) fmt::print("{}\n", describe(finding));
  }
  const nlohmann::ordered_json report{
      {"backend", baseline.devices.backend}, {"healthy", !has_fault(findings)}, {"findings", list}};
  if (as_json)
    fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
  return has_fault(findings) ? 1 : 0;
}

}  // namespace

void add_doctor_command(CLI::App& app, int& status) {
  struct Arguments {
    std::string command;
    std::pair<std::string, int> device;
    bool as_json = false;
  };
  const auto given = std::make_shared<Arguments>();
  CLI::App& command =
      *app.add_subcommand("doctor", "Check the health of the host and of the backend's devices");
  command.add_flag("--json", given->as_json, "As JSON");
  command
      .add_option("--health-check", given->command,
                  "Also run this in a shell. Any status but 0 is a fault")
      ->type_name("COMMAND");
  command.add_option("--test-here", given->device)->group("");
  command.callback([given, &status] {
    const auto& [backend, index] = given->device;
    status = backend.empty() ? examine_everything(given->command, given->as_json)
                             : test_device_here(backend, index);
  });
}

}  // namespace lockstep::cli
