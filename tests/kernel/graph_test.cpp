// Random programs, run by the scheduler and by a serial model that must agree with it.
#include <algorithm>
#include <mutex>
#include <optional>
#include <random>
#include <thread>

#include "kernel/envs.hpp"

namespace lockstep::test {
namespace {

constexpr std::size_t kLength = 6;

int mix(int a, int b) {
  return static_cast<int>((static_cast<unsigned>(a) * 2654435761U) ^
                          (static_cast<unsigned>(b) + 40503U));
}

// Each method does one thing to the real buffers and to the model, where a failure has no value.
class Program {
 public:
  Program(const Runtime& runtime, unsigned seed)
      : runtime_(runtime), random_(seed), variables_(1 + below(6)) {
    for (Variable& variable : variables_) replace(variable);
  }

  void step() {
    const std::size_t choice = below(100);
    if (choice < 70) {
      compute(choice < 35, choice % 23 == 0);
    } else if (choice < 85) {
      copy();
    } else if (choice < 92) {
      replace(variables_[below(variables_.size())]);
    } else {
      check(part(1 + below(kLength)));
    }
  }

  void check_all() {
    for (Variable& variable : variables_) {
      for (std::size_t i = 0; i < kLength; ++i) check(part_of(variable, i, 1));
    }
  }

 private:
  using Values = std::span<std::optional<int>>;

  struct Variable {
    Buffer buffer;
    std::array<std::optional<int>, kLength> model;
  };

  struct Part {
    Buffer buffer;
    Values model;

    [[nodiscard]] bool failed() const {
      return std::count(model.begin(), model.end(), std::nullopt) > 0;
    }

    [[nodiscard]] Numbers numbers() const {
      Numbers numbers;
      for (const auto& value : model) numbers.push_back(value.value_or(0));
      return numbers;
    }
  };

  std::size_t below(std::size_t bound) { return random_() % bound; }

  static Part part_of(Variable& variable, std::size_t start, std::size_t length) {
    return {variable.buffer.slice(start * sizeof(int), length * sizeof(int)),
            Values(variable.model).subspan(start, length)};
  }

  Part part(std::size_t length) {
    Variable& variable = variables_[below(variables_.size())];
    return part_of(variable, below(kLength - length + 1), length);
  }

  // The old buffer goes back to the cache while instructions may still use it.
  void replace(Variable& variable) {
    Numbers numbers(kLength);
    std::ranges::generate(numbers, [&] { return static_cast<int>(below(1000)); });
    variable.buffer = holding(runtime_, numbers);
    std::ranges::copy(numbers, variable.model.begin());
  }

  void compute(bool update, bool fail) {
    const Part a = part(1 + below(kLength));
    const Part b = part(1 + below(2));
    const Part y = part(1 + below(kLength));
    const auto function = [update, salt = static_cast<int>(below(1000))](std::span<const int> left,
                                                                         std::span<const int> right,
                                                                         std::span<int> to) {
      int state = salt;
      for (const int value : left) state = mix(state, value);
      if (salt % 16 == 0) std::this_thread::yield();
      for (const int value : right) state = mix(state, value);
      for (int& value : to) value = state = mix(state, update ? value : 0);
    };
    runtime_.submit("compute", reads<int>(a.buffer), reads<int>(b.buffer),
                    update ? updates<int>(y.buffer) : writes<int>(y.buffer),
                    [function, fail](auto... spans) {
                      if (fail) throw std::runtime_error("on purpose");
                      function(spans...);
                    });
    Numbers result = y.numbers();
    function(a.numbers(), b.numbers(), result);
    const bool failed = fail || a.failed() || b.failed() || (update && y.failed());
    std::ranges::transform(result, y.model.begin(),
                           [&](int value) { return failed ? std::nullopt : std::optional(value); });
  }

  void copy() {
    const std::size_t length = 1 + below(kLength);
    const Part from = part(length);
    const Part to = part(length);
    if (to.buffer.overlaps(from.buffer)) return;
    runtime_.copy(to.buffer, from.buffer);
    std::ranges::copy(from.model, to.model.begin());
    if (from.failed()) std::ranges::fill(to.model, std::nullopt);
  }

  static void check(const Part& part) {
    if (part.failed()) {
      EXPECT_ERROR(numbers_in(part.buffer), failed, "on purpose");
    } else {
      EXPECT_EQ(numbers_in(part.buffer), part.numbers());
    }
  }

  const Runtime& runtime_;
  std::minstd_rand random_;
  std::vector<Variable> variables_;
};

struct Scale {
  const char* backend;
  int threads;
  unsigned graphs;
};

class RandomGraphs : public testing::TestWithParam<Scale> {
 protected:
  static constexpr unsigned kSubmitters = 3;

  static void on_each_submitter(const std::function<void(unsigned)>& body) {
    std::vector<std::jthread> submitters;
    submitters.reserve(kSubmitters);
    for (unsigned i = 0; i < kSubmitters; ++i) submitters.emplace_back(body, i);
  }

  // Failures that were overwritten unseen would be logged at the end.
  void TearDown() override {
    testing::internal::CaptureStderr();
    EXPECT_ERROR(env.wait(), failed, "on purpose");
    testing::internal::GetCapturedStderr();
  }

  Env env{on(GetParam().backend, GetParam().threads)};
};

// The submitters run freely. Each has programs of its own, and all add to one counter.
TEST_P(RandomGraphs, OfIndependentSubmittersMatchASerialRun) {
  const Buffer counter = holding(env, {0});
  on_each_submitter([&](unsigned submitter) {
    for (unsigned seed = submitter; seed < GetParam().graphs && !HasFailure();
         seed += kSubmitters) {
      SCOPED_TRACE(seed);
      Program program(env, seed + 1);
      for (unsigned step = 0; step < 10 + seed % 60; ++step) program.step();
      env.submit("count", updates<int>(counter), [](auto value) { ++value[0]; });
      program.check_all();
    }
  });
  EXPECT_EQ(numbers_in(counter), Numbers{static_cast<int>(GetParam().graphs)});
}

// The submitters take turns at the same programs.
TEST_P(RandomGraphs, SharedBetweenSubmittersMatchASerialRun) {
  std::mutex turn;
  std::optional<Program> program;
  unsigned steps = 0;
  on_each_submitter([&](unsigned) {
    while (!HasFailure()) {
      const std::scoped_lock lock(turn);
      if (steps == 20 * GetParam().graphs) return;
      SCOPED_TRACE(steps / 20);
      if (steps % 20 == 0) program.emplace(env, 1'000'000 + steps / 20);
      program->step();
      if (++steps % 20 == 0) program->check_all();
    }
  });
  EXPECT_EQ(steps, 20 * GetParam().graphs);
}

INSTANTIATE_TEST_SUITE_P(On, RandomGraphs,
                         testing::Values(Scale{"cpu", 1, 2000}, Scale{"cpu", 2, 2000},
                                         Scale{"cpu", 4, 2000}, Scale{"deferred", 1, 300},
                                         Scale{"deferred", 3, 300}),
                         [](const auto& test) {
                           return test.param.backend + std::to_string(test.param.threads);
                         });

}  // namespace
}  // namespace lockstep::test
