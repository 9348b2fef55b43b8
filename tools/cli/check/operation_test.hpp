// Runs one operation on given arguments, in every way that the ABI allows, and judges the results.
#pragma once

#include <limits>
#include <string>

#include <lockstep/plugin/detail/signature.hpp>

#include "check/array.hpp"

namespace lockstep::check {

// One argument of a call and, for a buffer that is written, what it must hold afterwards.
struct Argument {
  // NOLINTBEGIN(google-explicit-constructor): these convert the items of a list.
  Argument(Array input) : before(std::move(input)) {}
  Argument(double real) : value{.real = real} {}
  template <std::integral Integer>
  Argument(Integer integer) : value{.integer = static_cast<int64_t>(integer)} {}
  // NOLINTEND(google-explicit-constructor)

  lks_argument value{};
  Array before{};
  Array after{};
  Doubles ideal{};  // With `tolerances`, in place of the bits of `after`.
  Doubles tolerances{};
};

[[nodiscard]] Argument exactly(Array result);
[[nodiscard]] Argument near(lks_type type, Doubles ideal, Doubles tolerances);
[[nodiscard]] Argument updated(Array before, Array after);

using Arguments = std::vector<Argument>;

// One operation in one type.
class OperationTest {
 public:
  OperationTest(Fixture& fixture, const lks_operation& operation, const char* signature,
                lks_type of);

  // Runs it twice for the same bits, off its alignment, and on several threads if the device is
  // synchronous. `in_place` lists the inputs that the first argument may be.
  void expect(const Arguments& arguments, std::initializer_list<std::size_t> in_place = {}) const;

  // It must report LKS_INVALID_ARGUMENT, once, and stay within its buffers.
  void expect_refusal(const Arguments& arguments) const;

  // For an operation with no reference: it must give the same bits twice, on made-up arguments.
  void expect_repetition() const;

  const lks_type type;

 private:
  struct Manner;
  struct Result;

  [[nodiscard]] Result run(const Arguments& arguments, const Manner& manner) const;
  [[nodiscard]] std::vector<Array> run_and_judge(const Arguments& arguments,
                                                 const Manner& manner) const;
  [[nodiscard]] std::string describe(const Arguments& arguments, const Manner& manner) const;

  Fixture& fixture_;
  const lks_operation& operation_;
  const plugin::detail::Signature signature_;
  std::vector<std::string> names_;
  mutable int queued_ = 0;  // A backlog takes time, so only the first few calls get one.
};

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

[[nodiscard]] inline float single(double value) { return static_cast<float>(value); }

// A standard operation, and the calls that try it.
struct Reference {
  const char* name;
  const char* signature;
  std::uint64_t types;
  void (*try_it)(const OperationTest&);
  bool is_core = true;
};

[[nodiscard]] std::vector<Reference> arithmetic_references();
[[nodiscard]] std::vector<Reference> creation_references();
[[nodiscard]] std::vector<Reference> learning_references();

}  // namespace lockstep::check
