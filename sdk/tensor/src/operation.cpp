#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include <lockstep/detail/backend.hpp>
#include <lockstep/detail/recorder.hpp>
#include <lockstep/operation.hpp>
#include <lockstep/plugin/error.hpp>

#include "checks.hpp"

namespace lockstep {
namespace {

using detail::refuse;
using plugin::detail::ArgumentKind;
using plugin::detail::kMaxArguments;

bool is_buffer(ArgumentKind kind) {
  return kind != ArgumentKind::integer && kind != ArgumentKind::real;
}

Access access_of(ArgumentKind kind) {
  if (kind == ArgumentKind::read) return Access::read;
  return kind == ArgumentKind::write ? Access::write : Access::update;
}

std::string names_of(std::uint64_t types) {
  std::vector<std::string_view> names;
  for (lks_type type = 0; type < plugin::kTypeCount; ++type) {
    if ((types & LKS_BIT(type)) != 0) names.push_back(plugin::type_name(type));
  }
  return fmt::to_string(fmt::join(names, " or "));
}

// As errors and traces show it.
std::string_view short_form(std::string_view name) {
  return name.substr(name.starts_with("lks.") ? 4 : 0);
}

}  // namespace

// One submitted operation. It keeps the numbers; the buffers come back as bindings.
class Operation::Call {
 public:
  Call(const Operation& operation, Type type)
      : run_(operation.entry_.run),
        data_(operation.entry_.data),
        signature_(operation.signature_),
        type_(type) {}

  void set(std::size_t place, std::int64_t bits) { numbers_[place] = bits; }

  void operator()(const detail::Context& context) const {
    std::array<lks_argument, kMaxArguments> arguments;
    auto binding = context.bindings.begin();
    for (std::size_t i = 0; i < signature_.size; ++i) {
      if (is_buffer(signature_.kinds[i])) {
        arguments[i].buffer = (binding++)->device;
      } else if (signature_.kinds[i] == ArgumentKind::real) {
        arguments[i].real = std::bit_cast<double>(numbers_[i]);
      } else {
        arguments[i].integer = numbers_[i];
      }
    }
    const lks_call call{sizeof(lks_call), static_cast<lks_type>(type_), arguments.data(), data_};
    plugin::ErrorSlot error;
    error.code = run_(context.stream, &call, &error);
    if (error.code != LKS_OK) throw Error(error, "");
  }

 private:
  decltype(lks_operation::run) run_;
  const void* data_;
  plugin::detail::Signature signature_;
  Type type_;
  std::array<std::int64_t, kMaxArguments> numbers_{};
};

Operation::Operation(const Runtime& runtime, std::string_view name)
    : identity_(detail::tables_of(runtime).descriptor.backend),
      backend_(runtime.settings().backend),
      name_(name) {
  const auto& all = detail::tables_of(runtime).operations;
  const auto found = std::ranges::find(all, name, &lks_operation::name);
  if (found == all.end()) return;
  const auto parsed = plugin::detail::parse_signature(found->signature);
  if (!parsed) {
    throw Error(ErrorCode::unsupported,
                fmt::format(R"(the {} backend gives "{}" the broken signature "{}")", backend_,
                            name, found->signature));
  }
  entry_ = *found;
  signature_ = *parsed;
}

void Operation::refuse_type(Type type, std::initializer_list<Argument> arguments) const {
  std::string example;
  for (const Argument& argument : arguments) {
    if (argument.tensor_ != nullptr && argument.tensor_->type() == type)
      example = ", as in " + describe(*argument.tensor_);
  }
  throw Error(
      ErrorCode::unsupported,
      fmt::format("the {} backend has no operation \"{}\" for {}{}. {}", backend_, name_,
                  to_string(type), example,
                  entry_.types != 0
                      ? fmt::format("It has one for {}.", names_of(entry_.types))
                      : fmt::format("`lockstep inspect {}` lists those that it has.", backend_)));
}

const Runtime& Operation::check(Type type, std::initializer_list<Argument> arguments,
                                bool in_place) const {
  if (!supports(type)) refuse_type(type, arguments);
  const std::string_view name = short_form(name_);
  const std::span list(arguments);
  const auto refuse_kinds = [&] { refuse(name, "the arguments do not match \"{}\"", signature()); };
  if (list.size() != signature_.size) refuse_kinds();
  const Tensor* first = nullptr;
  for (std::size_t i = 0; i < list.size(); ++i) {
    const ArgumentKind kind = signature_.kinds[i];
    const Tensor* tensor = list[i].tensor_;
    if ((tensor != nullptr) != is_buffer(kind) || list[i].is_real_ != (kind == ArgumentKind::real))
      refuse_kinds();
    if (tensor == nullptr) continue;
    if (first == nullptr) first = tensor;
    if (tensor->runtime() != first->runtime()) {
      const auto place = [](const Tensor* of) {
        const Settings& settings = of->runtime().settings();
        return fmt::format("{} on {}:{}", describe(*of), settings.backend, settings.device);
      };
      refuse(name, "{} and {} belong to two different Envs", place(first), place(tensor));
    }
    for (std::size_t j = 0; j < i; ++j) {
      const Tensor* other = list[j].tensor_;
      const int reads =
          int{kind == ArgumentKind::read} + int{signature_.kinds[j] == ArgumentKind::read};
      if (other == nullptr || reads == 2 || !other->buffer().overlaps(tensor->buffer())) continue;
      if (in_place && reads == 1 && other->buffer() == tensor->buffer()) continue;
      refuse(name, "{} and {} overlap, and one of them is written", describe(*other),
             describe(*tensor));
    }
  }
  if (first == nullptr) refuse(name, "an operation needs at least one tensor");
  return first->runtime();
}

void Operation::operator()(Type type, std::initializer_list<Argument> arguments,
                           bool in_place) const {
  const Runtime& runtime = check(type, arguments, in_place);
  if (detail::tables_of(runtime).descriptor.backend != identity_) {
    refuse(short_form(name_), "it is not an operation of the {} backend, which its tensors are on",
           runtime.settings().backend);
  }
  Call call(*this, type);
  std::array<Use, kMaxArguments> uses;
  std::size_t count = 0;
  for (std::size_t place = 0; const Argument& argument : arguments) {
    if (argument.tensor_ != nullptr) {
      uses[count++] = {&argument.tensor_->buffer(), access_of(signature_.kinds[place])};
    } else {
      call.set(place, argument.is_real_ ? std::bit_cast<std::int64_t>(argument.value_.real)
                                        : argument.value_.integer);
    }
    ++place;
  }
  if (detail::Recorder* recorder = detail::Recorder::current(runtime)) {
    detail::Recorder::Call recorded{
        std::string(short_form(name_)), entry_.run, entry_.data, static_cast<lks_type>(type), {}};
    std::ranges::transform(arguments, recorded.arguments.begin(), [](const Argument& argument) {
      return argument.tensor_ != nullptr
                 ? lks_argument{.buffer = detail::place_of(argument.tensor_->buffer())}
                 : argument.value_;
    });
    return recorder->add(std::move(recorded), std::span(uses).first(count));
  }
  detail::submit(runtime, {short_form(name_), detail::Lane::compute, std::span(uses).first(count),
                           detail::task_of(call)});
}

}  // namespace lockstep
