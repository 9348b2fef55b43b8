// The conformance suite. Each check runs in a process of its own.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "check/fixture.hpp"

namespace lockstep::check {

struct Check {
  std::string name;
  std::string rule;   // What the ABI demands.
  std::string needs;  // An earlier check, without which this one would show nothing.

  // Returns if the check has passed, perhaps with a remark.
  std::function<std::string(const BarePlugin&)> run;
  bool on_ranks = false;
  int repeats = 1;  // In as many processes, whose remarks must be equal word for word.
};

using Checks = std::vector<Check>;

[[nodiscard]] Checks description_checks(const std::filesystem::path& file);
[[nodiscard]] Checks memory_checks();
[[nodiscard]] Checks stream_checks();
[[nodiscard]] Checks extension_checks();
[[nodiscard]] Checks operation_checks();
[[nodiscard]] Check own_operation_check(const std::string& name);
[[nodiscard]] Checks collective_checks();
[[nodiscard]] Checks collective_fault_checks();

}  // namespace lockstep::check
