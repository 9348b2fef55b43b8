// Runs one operation on given arguments, in every way that the ABI allows, and judges the results.
#pragma once

#include <bit>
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
  Doubles ideal{};  // With `tolerances`, all that binds a plugin which declares no arithmetic.
  Doubles tolerances{};
};

[[nodiscard]] Argument exactly(const Array& result);
[[nodiscard]] Argument near(const Array& result, Doubles ideal, Doubles tolerances);
[[nodiscard]] Argument copied(Array result);  // Its NaNs keep their bits.
[[nodiscard]] Argument updated(Array before, const Array& after);

using Arguments = std::vector<Argument>;

// One operation in one type.
class OperationTest {
 public:
  OperationTest(Fixture& fixture, const lks_operation& operation, const char* signature,
                lks_type of);

  // Runs it again for the same bits: with its loops in another order, and off its alignment.
  // `in_place` lists the inputs that the first argument may be. A call on over 2^20 elements runs
  // once.
  void expect(const Arguments& arguments, std::initializer_list<std::size_t> in_place = {}) const;

  // For a large call. It is left out if the device cannot allocate that much.
  void expect_once(const Arguments& arguments) const;

  // Runs the largest call that `expect` has had beside one on other values, through `other`.
  void expect_independence(const OperationTest& other) const;

  // A hash of the results, which are not judged.
  [[nodiscard]] std::size_t digest(const Arguments& arguments) const;

  // It must report LKS_INVALID_ARGUMENT, once, and stay within its buffers.
  void expect_refusal(const Arguments& arguments) const;

  // For an operation with no reference: it must give the same bits twice, on made-up arguments.
  void expect_repetition() const;

  const lks_type type;
  const bool keeps_arithmetic;

 private:
  struct Variant;
  struct Result;

  [[nodiscard]] Result run(const Arguments& arguments, const Variant& variant) const;
  [[nodiscard]] std::vector<Array> run_and_judge(const Arguments& arguments,
                                                 const Variant& variant) const;
  [[nodiscard]] std::string describe(const Arguments& arguments, const Variant& variant) const;

  Fixture& fixture_;
  const lks_operation& operation_;
  const plugin::detail::Signature signature_;
  std::vector<std::string> names_;
  mutable Arguments largest_;
  mutable int queued_ = 0;  // A backlog takes time, so only the first few calls get one.
};

// A fault that starts at 2^20 elements must show.
inline constexpr int kLarge = (1 << 20) + (1 << 12) + 3;

// Negative, and with a payload that every type keeps some of.
inline constexpr auto kOddNaN = std::bit_cast<double>(0xFFFD'2345'6000'0000U);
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
[[nodiscard]] std::vector<Reference> product_references();
[[nodiscard]] std::vector<Reference> reduction_references();

}  // namespace lockstep::check
