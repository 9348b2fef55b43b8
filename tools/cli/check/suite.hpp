// Runs the conformance checks on a plugin, each in a process of its own.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>

namespace lockstep::check {

struct SuiteOptions {
  std::filesystem::path file;
  std::string only;  // Runs those whose names start with this, and those that they need.
  int ranks = 3;     // The most. Ranks share no accelerator.
  int timeout = 60;  // Seconds for each check.
};

struct Result {
  std::string name;
  std::string rule;
  std::string status;  // One of verdict.hpp's.
  std::string reason;
  std::string not_tried{};  // What a pass leaves open, and why.
};

// Calls `show` as each result comes in.
void run_suite(const SuiteOptions& options, const std::function<void(const Result&)>& show);

// The child's side, which `lockstep check --here NAME` reaches. Returns its exit status.
[[nodiscard]] int run_here(const SuiteOptions& options, const std::string& name);

}  // namespace lockstep::check
