// What the kernel's tests share.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <lockstep/env.hpp>

#include "support/errors.hpp"
#include "support/surroundings.hpp"

namespace lockstep::test {

inline Options on(const std::string& backend, int threads = 2,
                  const std::map<std::string, std::string>& plugin_options = {}) {
  return {.backend = backend,
          .plugin_path = BUILD_FOLDER "/tests/plugins",
          .threads = threads,
          .plugin_options = plugin_options};
}

// A test that runs on a synchronous backend and on an asynchronous one.
class OnEachBackend : public testing::TestWithParam<const char*> {
 protected:
  Env env{on(GetParam())};
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define ON_EACH_BACKEND(Suite)                                            \
  using Suite = OnEachBackend;                                            \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values("cpu", "deferred"), \
                           [](const auto& test) { return test.param; })
// NOLINTEND(bugprone-macro-parentheses)

using Numbers = std::vector<int>;

inline Buffer holding(const Runtime& runtime, const Numbers& numbers) {
  Buffer buffer = runtime.allocate(numbers.size() * sizeof(int));
  runtime.write(buffer, std::as_bytes(std::span(numbers)));
  return buffer;
}

inline Numbers numbers_in(const Buffer& buffer) {
  Numbers numbers(buffer.size() / sizeof(int));
  buffer.runtime().read(std::as_writable_bytes(std::span(numbers)), buffer);
  return numbers;
}

// Holds a worker inside an instruction until it is opened.
class Gate {
 public:
  void pass() {
    ++arrived_;
    EXPECT_TRUE(eventually([this] { return open_.load(); }));
  }

  // Returns once a worker is inside an instruction that updates the buffer.
  void block(const Buffer& buffer) {
    const int before = arrived_;
    buffer.runtime().submit("gate", updates(buffer), [this](auto) { pass(); });
    EXPECT_TRUE(eventually([&] { return arrived_ > before; }));
  }

  void open() { open_ = true; }

 private:
  std::atomic<int> arrived_{0};
  std::atomic<bool> open_{false};
};

}  // namespace lockstep::test
