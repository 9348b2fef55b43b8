#include "check/operation_test.hpp"

#include <sstream>
#include <thread>

#include "check/backlog.hpp"
#include "check/checks.hpp"
#include "check/fenced.hpp"

namespace lockstep::check {
namespace {

using plugin::detail::ArgumentKind;

bool is_buffer(ArgumentKind kind) {
  return kind != ArgumentKind::integer && kind != ArgumentKind::real;
}

std::string check_operation(const BarePlugin& plugin, const Reference& reference) {
  const auto& all = plugin.tables.operations;
  const auto entry = std::ranges::find(all, std::string_view(reference.name), &lks_operation::name);
  if (entry == all.end())
    conclude(kNotSupported, reference.is_core ? "it is in the core set, which training needs"
                                              : "the core set stands in for it");
  if (plugin::detail::parse_signature(entry->signature) !=
      plugin::detail::parse_signature(reference.signature))
    fail(R"(its signature is "{}", but must be "{}")", entry->signature, reference.signature);

  Fixture fixture(plugin);
  std::string lacking;
  for (lks_type type = 0; type < plugin::kTypeCount; ++type) {
    const bool is_declared = (entry->types & LKS_BIT(type)) != 0;
    const bool is_defined = (reference.types & LKS_BIT(type)) != 0;
    if (is_declared && !is_defined)
      fail("it is declared for {}, for which it has no definition", plugin::type_name(type));
    if (is_declared) reference.try_it(OperationTest(fixture, *entry, reference.signature, type));
    if (is_defined && !is_declared)
      lacking.append(lacking.empty() ? "it lacks " : ", ").append(plugin::type_name(type));
  }
  return lacking;
}

}  // namespace

Argument exactly(Array result) { return updated({}, std::move(result)); }

Argument near(lks_type type, Doubles ideal, Doubles tolerances) {
  Argument argument = exactly(Array::of(type, ideal));
  argument.ideal = std::move(ideal);
  argument.tolerances = std::move(tolerances);
  return argument;
}

Argument updated(Array before, Array after) {
  Argument argument(std::move(before));
  argument.after = std::move(after);
  return argument;
}

struct OperationTest::Manner {
  const char* name = "";
  std::byte garbage{0xFF};  // What an output holds beforehand: at first, NaNs.
  bool is_shifted = false;
  bool is_queued = false;  // With no wait from the uploads to the downloads.
  std::size_t alias = 0;   // The input that the first argument is, unless 0.
};

struct OperationTest::Result {
  std::vector<Array> buffers;  // By argument.
  Refusal refusal;
};

OperationTest::OperationTest(Fixture& fixture, const lks_operation& operation,
                             const char* signature, lks_type of)
    : type(of),
      fixture_(fixture),
      operation_(operation),
      signature_(plugin::detail::parse_signature(signature).value_or(plugin::detail::Signature{})) {
  std::istringstream words(signature);
  for (std::string argument; std::getline(words, argument, ',');)
    names_.push_back(argument.substr(argument.rfind(' ') + 1));
}

std::string OperationTest::describe(const Arguments& arguments, const Manner& manner) const {
  std::string text(plugin::type_name(type));
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (signature_.kinds.at(i) == ArgumentKind::integer)
      text += fmt::format(", {} {}", names_[i], arguments[i].value.integer);
    if (signature_.kinds.at(i) == ArgumentKind::real)
      text += fmt::format(", {} {}", names_[i], arguments[i].value.real);
  }
  return text + manner.name;
}

OperationTest::Result OperationTest::run(const Arguments& arguments, const Manner& manner) const {
  std::vector<std::optional<Fenced>> buffers(arguments.size());
  std::vector<lks_argument> values(arguments.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Argument& argument = arguments[i];
    values[i] = argument.value;
    if (!is_buffer(signature_.kinds.at(i)) || (i == 0 && manner.alias != 0)) continue;
    const bool is_output = signature_.kinds.at(i) == ArgumentKind::write;
    const Array garbage{argument.after.type, Bytes(argument.after.bytes.size(), manner.garbage)};
    values[i].buffer =
        buffers[i]
            .emplace(fixture_, is_output ? garbage : argument.before, manner.is_shifted)
            .buffer();
  }
  if (manner.alias != 0) {
    values[0] = values[manner.alias];
    buffers[0].swap(buffers[manner.alias]);
  }

  const auto each = [&](void (Fenced::*transfer)(lks_stream*) const) {
    for (const std::optional<Fenced>& buffer : buffers) {
      if (buffer) ((*buffer).*transfer)(fixture_.stream());
    }
  };
  std::optional<Backlog> backlog;
  if (manner.is_queued) backlog.emplace(fixture_).add_to(fixture_.stream());
  each(&Fenced::upload);
  if (!manner.is_queued) fixture_.finish(fixture_.stream());
  const lks_call call{sizeof(lks_call), type, values.data(), operation_.data};
  Result result{std::vector<Array>(arguments.size()),
                attempt(operation_.name, operation_.run, fixture_.stream(), &call)};
  if (const Refusal late = manner.is_queued ? Refusal() : fixture_.outcome_of(fixture_.stream()))
    result.refusal = late;
  each(&Fenced::download);
  if (const Refusal late = fixture_.outcome_of(fixture_.stream())) result.refusal = late;
  if (result.refusal && result.refusal->device_lost != 0)
    fail("{}: the device is lost: {}", describe(arguments, manner), result.refusal->text());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::optional<Fenced>& buffer = buffers[i];
    if (!buffer) continue;
    const std::string what = describe(arguments, manner) + ": " + names_[i];
    result.buffers[i] = buffer->result(what);
    if (signature_.kinds.at(i) == ArgumentKind::read)
      expect_bytes(what + ", which it may only read", result.buffers[i].bytes,
                   arguments[i].before.bytes);
  }
  return result;
}

std::vector<Array> OperationTest::run_and_judge(const Arguments& arguments,
                                                const Manner& manner) const {
  Result result = run(arguments, manner);
  if (result.refusal) fail("{}: {}", describe(arguments, manner), result.refusal->text());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Argument& argument = arguments[i];
    if (argument.after.bytes.empty()) continue;
    const std::string what = describe(arguments, manner) + ": " + names_[i];
    if (argument.tolerances.empty()) {
      expect_exactly(what, result.buffers[i], argument.after);
    } else {
      expect_near(what, result.buffers[i], argument.ideal, argument.tolerances);
    }
  }
  return std::move(result.buffers);
}

void OperationTest::expect(const Arguments& arguments,
                           std::initializer_list<std::size_t> in_place) const {
  const std::vector<Array> first = run_and_judge(arguments, {});
  const auto repeat = [&](const char* name) {
    const Manner manner{name, std::byte{0x3C}};
    const std::vector<Array> again = run_and_judge(arguments, manner);
    for (std::size_t i = 0; i < first.size(); ++i) {
      if (again[i].bytes != first[i].bytes)
        fail("{}: {} has other bits than the first time", describe(arguments, manner), names_[i]);
    }
  };
  fixture_.scatters_loops = true;
  repeat(", run again with its loops in another order");
  fixture_.scatters_loops = false;
  if (!fixture_.has(LKS_DEVICE_ASYNCHRONOUS)) {
    const std::jthread beside(repeat, ", on two threads at once");
    repeat(", on two threads at once");
  } else if (!first[0].bytes.empty() && queued_++ < 3) {
    std::ignore = run_and_judge(
        arguments, {.name = ", out of order with its stream's copies", .is_queued = true});
  }
  std::ignore = run_and_judge(arguments, {.name = ", aligned to one element", .is_shifted = true});
  for (const std::size_t alias : in_place)
    std::ignore = run_and_judge(arguments, {.name = ", in place", .alias = alias});
}

void OperationTest::expect_refusal(const Arguments& arguments) const {
  const Manner manner{", with an index or label out of range"};
  const Refusal refusal = run(arguments, manner).refusal;
  if (!refusal) fail("{}: it reports no error", describe(arguments, manner));
  if (refusal->code != LKS_INVALID_ARGUMENT)
    fail("{}: the status is {}, not LKS_INVALID_ARGUMENT: {}", describe(arguments, manner),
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

Check own_operation_check(const std::string& name) {
  const auto run = [name](const BarePlugin& plugin) -> std::string {
    const auto entry = std::ranges::find(plugin.tables.operations, name, &lks_operation::name);
    if (entry == plugin.tables.operations.end())
      fail("there is no check or operation named \"{}\"", name);
    Fixture fixture(plugin);
    for (lks_type type = 0; type < plugin::kTypeCount; ++type) {
      if ((entry->types & LKS_BIT(type)) != 0)
        OperationTest(fixture, *entry, entry->signature, type).expect_repetition();
    }
    return "it has no reference, so it was only run twice";
  };
  return {name, "It stays within its buffers, and gives the same bits each time", "stream_order",
          run};
}

Checks operation_checks() {
  Checks checks;
  for (const auto& references :
       {creation_references(), arithmetic_references(), learning_references()}) {
    for (const Reference& reference : references) {
      checks.push_back(
          {reference.name, "It gives what operations.h defines, and the same bits each time",
           "stream_order",
           [reference](const BarePlugin& plugin) { return check_operation(plugin, reference); }});
    }
  }
  return checks;
}

}  // namespace lockstep::check
