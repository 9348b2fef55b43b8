#include "health/examination.hpp"

#include <fmt/format.h>

#include <algorithm>

#include <lockstep/error.hpp>
#include <lockstep/os/child.hpp>
#include <lockstep/os/text.hpp>

namespace lockstep::cli {
namespace {

using enum Finding::Status;

Finding run_command(const std::string& command) {
  constexpr std::chrono::seconds kPatience{300};
  constexpr std::size_t kShown = 500;
  const auto child = os::run_child({"/bin/sh", "-c", command}, kPatience);
  const std::string output =
      os::trimmed(child.output.substr(child.output.size() - std::min(kShown, child.output.size())));
  if (child.timed_out)
    return {"health-check", unknown, fmt::format("it did not end within {} s", kPatience.count())};
  if (child.status == 0 && child.signal == 0) return {"health-check", ok, output};
  return {"health-check", fault,
          fmt::format("status {}{}{}", child.signal != 0 ? 128 + child.signal : child.status,
                      output.empty() ? "" : ": ", output)};
}

}  // namespace

Findings examine(const Baseline& baseline, const std::set<std::string>& used,
                 const std::string& command) {
  // The host comes first, so that nothing which the tests cause is put down to the job.
  Findings findings = examine_host(baseline.host, read_host(), used);
  const DeviceList& before = baseline.devices;
  std::ranges::move(
      examine_devices(before, before.backend.empty() ? before : list_devices(before.backend), used),
      std::back_inserter(findings));
  if (!command.empty()) findings.push_back(run_command(command));
  return findings;
}

bool has_fault(const Findings& findings) {
  return std::ranges::count(findings, fault, &Finding::status) > 0;
}

std::string describe(const Finding& finding) {
  return fmt::format("{:9}{}{}{}", to_string(finding.status), finding.check,
                     finding.detail.empty() ? "" : ": ", finding.detail);
}

}  // namespace lockstep::cli
