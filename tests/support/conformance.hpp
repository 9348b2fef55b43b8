// Runs `lockstep check`.
#pragma once

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include <map>

#include "support/errors.hpp"
#include "support/process.hpp"

namespace lockstep::test {

struct Conformance {
  Outcome outcome;
  std::map<std::string, nlohmann::json> checks;  // By name.
  std::string first_failure;

  [[nodiscard]] int count(std::string_view prefix, std::string_view status) const {
    return static_cast<int>(std::ranges::count_if(checks, [&](const auto& check) {
      return check.first.starts_with(prefix) && check.second.at("status") == status;
    }));
  }
};

inline Conformance conformance(Command arguments, const Variables& variables = {},
                               const std::string& program = BUILD_FOLDER "/bin/lockstep") {
  arguments.insert(arguments.begin(), {program, "check", "--json"});
  Conformance result{run(arguments, variables), {}, {}};
  const auto report = nlohmann::json::parse(result.outcome.out);
  for (const auto& check : report.at("checks")) {
    result.checks[check.at("name")] = check;
    if (check.at("status") == "fail" && result.first_failure.empty())
      result.first_failure = check.at("name");
  }
  EXPECT_EQ(report.at("passed"), result.first_failure.empty());
  EXPECT_EQ(result.outcome.status, result.first_failure.empty() ? 0 : 1);
  return result;
}

inline constexpr int kCoreSet = 23;

}  // namespace lockstep::test
