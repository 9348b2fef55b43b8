#include "check/operation_test.hpp"

#include <algorithm>
#include <sstream>
#include <thread>

#include "check/backlog.hpp"
#include "check/fenced.hpp"

namespace lockstep::check {
namespace {

using plugin::detail::ArgumentKind;

bool is_buffer(ArgumentKind kind) {
  return kind != ArgumentKind::integer && kind != ArgumentKind::real;
}

bool is_large(const Argument& argument) {
  return std::max(argument.before.size(), argument.after.size()) > std::size_t{1} << 20U;
}

std::size_t bytes_in(const Arguments& arguments) {
  std::size_t total = 0;
  for (const Argument& argument : arguments)
    total += argument.before.bytes.size() + argument.after.bytes.size();
  return total;
}

}  // namespace

Argument exactly(const Array& result) { return updated({}, result); }

Argument copied(Array result) {
  Argument argument{Array()};
  argument.after = std::move(result);
  return argument;
}

Argument near(const Array& result, Doubles ideal, Doubles tolerances) {
  Argument argument = exactly(result);
  argument.ideal = std::move(ideal);
  argument.tolerances = std::move(tolerances);
  return argument;
}

Argument updated(Array before, const Array& after) {
  Argument argument(std::move(before));
  argument.after = after.canonical();
  return argument;
}

struct OperationTest::Variant {
  const char* name = "";
  std::byte garbage{0xFF};  // What an output holds beforehand: at first, NaNs.
  bool is_shifted = false;
  bool is_queued = false;  // With no wait from the uploads to the downloads.
  std::size_t alias = 0;   // The input that the first argument is, unless 0.
  std::function<void()> before_call{};
};

struct OperationTest::Result {
  std::vector<Array> buffers;  // By argument.
  Refusal refusal;
};

OperationTest::OperationTest(Fixture& fixture, const lks_operation& operation,
                             const char* signature, lks_type of)
    : type(of),
      keeps_arithmetic(fixture.arithmetic() == LKS_ARITHMETIC_VERSION),
      fixture_(fixture),
      operation_(operation),
      signature_(plugin::detail::parse_signature(signature).value_or(plugin::detail::Signature{})) {
  std::istringstream words(signature);
  for (std::string argument; std::getline(words, argument, ',');)
    names_.push_back(argument.substr(argument.rfind(' ') + 1));
}

std::string OperationTest::describe(const Arguments& arguments, const Variant& variant) const {
  std::string text(plugin::type_name(type));
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (signature_.kinds.at(i) == ArgumentKind::integer)
      text += fmt::format(", {} {}", names_[i], arguments[i].value.integer);
    if (signature_.kinds.at(i) == ArgumentKind::real)
      text += fmt::format(", {} {}", names_[i], arguments[i].value.real);
  }
  return text + variant.name;
}

OperationTest::Result OperationTest::run(const Arguments& arguments, const Variant& variant) const {
  std::vector<std::optional<Fenced>> buffers(arguments.size());
  std::vector<lks_argument> values(arguments.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Argument& argument = arguments[i];
    values[i] = argument.value;
    if (!is_buffer(signature_.kinds.at(i)) || (i == 0 && variant.alias != 0)) continue;
    const bool is_output = signature_.kinds.at(i) == ArgumentKind::write;
    const Array garbage{argument.after.type, Bytes(argument.after.bytes.size(), variant.garbage)};
    values[i].buffer =
        buffers[i]
            .emplace(fixture_, is_output ? garbage : argument.before, variant.is_shifted)
            .buffer();
  }
  if (variant.alias != 0) {
    values[0] = values[variant.alias];
    buffers[0].swap(buffers[variant.alias]);
  }

  const auto each = [&](void (Fenced::*transfer)(lks_stream*) const) {
    for (const std::optional<Fenced>& buffer : buffers) {
      if (buffer) ((*buffer).*transfer)(fixture_.stream());
    }
  };
  std::optional<Backlog> backlog;
  if (variant.is_queued) backlog.emplace(fixture_).add_to(fixture_.stream());
  each(&Fenced::upload);
  if (!variant.is_queued) fixture_.finish(fixture_.stream());
  const lks_call call{sizeof(lks_call), type, values.data(), operation_.data};
  if (variant.before_call) variant.before_call();
  Result result{std::vector<Array>(arguments.size()),
                attempt(operation_.name, operation_.run, fixture_.stream(), &call)};
  if (const Refusal late = variant.is_queued ? Refusal() : fixture_.outcome_of(fixture_.stream()))
    result.refusal = late;
  each(&Fenced::download);
  if (const Refusal late = fixture_.outcome_of(fixture_.stream())) result.refusal = late;
  if (result.refusal && result.refusal->device_lost != 0)
    fail("{}: the device is lost: {}", describe(arguments, variant), result.refusal->text());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::optional<Fenced>& buffer = buffers[i];
    if (!buffer) continue;
    const std::string what = describe(arguments, variant) + ": " + names_[i];
    result.buffers[i] = buffer->result(what);
    if (signature_.kinds.at(i) == ArgumentKind::read)
      expect_bytes(what + ", which it may only read", result.buffers[i].bytes,
                   arguments[i].before.bytes);
  }
  return result;
}

std::vector<Array> OperationTest::run_and_judge(const Arguments& arguments,
                                                const Variant& variant) const {
  Result result = run(arguments, variant);
  if (result.refusal) fail("{}: {}", describe(arguments, variant), result.refusal->text());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Argument& argument = arguments[i];
    if (argument.after.bytes.empty()) continue;
    const std::string what = describe(arguments, variant) + ": " + names_[i];
    if (!argument.tolerances.empty())
      expect_near(what, result.buffers[i], argument.ideal, argument.tolerances);
    if (keeps_arithmetic) {
      expect_identical(what, result.buffers[i], argument.after);
    } else if (argument.tolerances.empty()) {
      expect_exactly(what, result.buffers[i], argument.after);
    }
  }
  return std::move(result.buffers);
}

void OperationTest::expect(const Arguments& arguments,
                           std::initializer_list<std::size_t> in_place) const {
  if (std::ranges::any_of(arguments, is_large)) return expect_once(arguments);
  const std::vector<Array> first = run_and_judge(arguments, {});
  const auto repeat = [&](const Variant& variant) {
    const std::vector<Array> again = run_and_judge(arguments, variant);
    for (std::size_t i = 0; i < first.size(); ++i) {
      if (again[i].bytes != first[i].bytes &&
          again[i].canonical().bytes != first[i].canonical().bytes)
        fail("{}: {} has other bits than the first time", describe(arguments, variant), names_[i]);
    }
  };
  fixture_.scatters_loops = true;
  repeat({", run again with its loops in another order", std::byte{0x3C}});
  fixture_.scatters_loops = false;
  if (fixture_.has(LKS_DEVICE_ASYNCHRONOUS) && !first[0].bytes.empty() && queued_++ < 3)
    repeat({.name = ", out of order with its stream's copies", .is_queued = true});
  repeat({.name = ", aligned to one element", .is_shifted = true});
  for (const std::size_t alias : in_place)
    std::ignore = run_and_judge(arguments, {.name = ", in place", .alias = alias});
  if (bytes_in(arguments) >= bytes_in(largest_)) largest_ = arguments;
}

void OperationTest::expect_once(const Arguments& arguments) const {
  if (bytes_in(arguments) > fixture_.info.largest_allocation) return;
  fixture_.scatters_loops = true;
  std::ignore = run_and_judge(arguments, {});
  fixture_.scatters_loops = false;
}

// Two calls on equal values would leave equal values in a workspace that they share.
void OperationTest::expect_independence(const OperationTest& other) const {
  Arguments changed = largest_;
  for (Argument& argument : changed) argument.before = argument.before.reversed();
  if (std::ranges::all_of(changed, [](const Argument& each) { return each.before.bytes.empty(); }))
    ++changed.back().value.integer;  // The bits of a fill, or the counter of a draw.

  constexpr int kOverlaps = 6;
  std::atomic<int> arrived{0};
  const auto repeat = [&](const OperationTest& test, const Arguments& arguments,
                          const Result& alone) {
    for (int round = 1; round <= kOverlaps; ++round) {
      const auto start_together = [&] {
        for (++arrived; arrived < 2 * round;) std::this_thread::yield();
      };
      const Variant variant{.name = ", while another thread runs it on other values",
                            .before_call = start_together};
      const Result result = test.run(arguments, variant);
      if (result.refusal) fail("{}: {}", describe(arguments, variant), result.refusal->text());
      for (std::size_t i = 0; i < arguments.size(); ++i) {
        if (result.buffers[i].bytes != alone.buffers[i].bytes)
          fail("{}: {} has other bits than alone", describe(arguments, variant), names_[i]);
      }
    }
  };
  const Result own = run(largest_, {});
  const Result others = other.run(changed, {});
  const std::jthread beside([&] { repeat(other, changed, others); });
  repeat(*this, largest_, own);
}

std::size_t OperationTest::digest(const Arguments& arguments) const {
  const Result result = run(arguments, {});
  if (result.refusal) fail("{}: {}", describe(arguments, {}), result.refusal->text());
  const Bytes& bytes = result.buffers[0].bytes;
  return std::hash<std::string_view>{}({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

void OperationTest::expect_refusal(const Arguments& arguments) const {
  const Variant variant{", with an index or label out of range"};
  const Refusal refusal = run(arguments, variant).refusal;
  if (!refusal) fail("{}: it reports no error", describe(arguments, variant));
  if (refusal->code != LKS_INVALID_ARGUMENT)
    fail("{}: the status is {}, not LKS_INVALID_ARGUMENT: {}", describe(arguments, variant),
         refusal->code, refusal->text());
}

void OperationTest::expect_repetition() const {
  const Array values = Array::of(type, noise(type, 1 << 16, 1, 3));
  Arguments arguments;
  for (std::size_t i = 0; i < signature_.size; ++i) {
    const ArgumentKind kind = signature_.kinds.at(i);
    arguments.push_back(kind == ArgumentKind::integer ? Argument(3)
                        : kind == ArgumentKind::real  ? Argument(0.5)
                                                      : updated(values, values));
  }
  fixture_.scatters_loops = true;
  const Result first = run(arguments, {});
  if (first.refusal && first.refusal->code == LKS_INVALID_ARGUMENT)
    conclude(kNotSupported,
             "it has no reference, and refuses made-up arguments: " + first.refusal->text());
  if (first.refusal) fail("{}: {}", describe(arguments, {}), first.refusal->text());
  const Result second = run(arguments, {.is_queued = true});
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (first.buffers[i].bytes != second.buffers[i].bytes)
      fail("{}: {} has other bits when it is run again behind other work", describe(arguments, {}),
           names_[i]);
  }
}

}  // namespace lockstep::check
