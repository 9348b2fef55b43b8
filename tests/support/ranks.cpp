#include "support/ranks.hpp"

#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

namespace lockstep::test {
namespace {

constexpr const char* kInside = "INSIDE_TEST_PROCESS";

Outcome rerun(const std::function<Command(const Command&)>& wrap, const std::function<void()>& body,
              Variables variables) {
  if (std::getenv(kInside) != nullptr) {
    // Deals the ranks out to what Lockstep then takes for so many hosts.
    if (const char* hosts = std::getenv("TEST_HOSTS"))
      setenv("LOCKSTEP_HOST_RANK", std::to_string(own_rank() % std::stoi(hosts)).c_str(), 1);
    try {
      body();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "uncaught: %s\n", error.what());
      std::exit(1);
    }
    std::exit(testing::Test::HasFailure() ? 1 : 0);
  }
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  variables[kInside] = "1";
  return run(wrap({std::filesystem::read_symlink("/proc/self/exe"), "--gtest_brief=1",
                   std::string("--gtest_filter=") + test.test_suite_name() + "." + test.name()}),
             variables);
}

}  // namespace

Outcome on_ranks(int ranks, const std::function<void()>& body, const Variables& variables,
                 const Command& options) {
  return rerun([&](const Command& command) { return launch(ranks, command, options); }, body,
               variables);
}

Outcome in_new_process(const std::function<void()>& body, const Variables& variables) {
  return rerun(std::identity(), body, variables);
}

int own_rank() {
  const char* rank = std::getenv("LOCKSTEP_RANK");
  return rank != nullptr ? std::stoi(rank) : 0;
}

}  // namespace lockstep::test
