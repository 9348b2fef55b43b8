#include <fmt/format.h>

#include <array>
#include <bit>
#include <vector>

#include <lockstep/detail/backend.hpp>
#include <lockstep/operation.hpp>
#include <lockstep/plugin/error.hpp>

#include "checks.hpp"

namespace lockstep {
namespace {

using detail::refuse;
using plugin::ArgumentKind;
using plugin::kMaxArguments;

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

struct Extension {
  explicit Extension(const Runtime& runtime)
      : table(detail::find_extension<lks_operations>(runtime, LKS_EXTENSION_OPERATIONS)) {}

  const lks_operations* table;
};

}  // namespace

// One submitted operation. It keeps the numbers; the buffers come back as bindings.
class Operation::Call {
 public:
  Call(const Operation& operation, Type type)
      : entry_(operation.entry_), signature_(operation.signature_), type_(type) {}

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
    const lks_call call{sizeof(lks_call), static_cast<lks_type>(type_), arguments.data(),
                        entry_->data};
    plugin::ErrorSlot error;
    error.code = entry_->run(context.stream, &call, &error);
    if (error.code != LKS_OK) throw Error(error, "");
  }

 private:
  const lks_operation* entry_;
  plugin::Signature signature_;
  Type type_;
  std::array<std::int64_t, kMaxArguments> numbers_{};
};

Operation::Operation(const Runtime& runtime, std::string_view name)
    : table_(Extension(runtime).table) {
  for (const auto* next = table_ != nullptr ? table_->list : nullptr;
       next != nullptr && *next != nullptr; ++next) {
    if ((*next)->struct_size >= sizeof(lks_operation) && (*next)->name == name) entry_ = *next;
  }
  const std::string& backend = runtime.settings().backend;
  if (entry_ == nullptr) {
    throw Error(ErrorCode::unsupported,
                fmt::format("the {} backend has no operation \"{}\"", backend, name));
  }
  const auto parsed = plugin::parse_signature(entry_->signature);
  if (!parsed) {
    throw Error(ErrorCode::unsupported,
                fmt::format(R"(the {} backend gives "{}" the broken signature "{}")", backend, name,
                            entry_->signature));
  }
  signature_ = *parsed;
  name_ = entry_->name;
  if (name_.starts_with("lks.")) name_.remove_prefix(4);
}

const Runtime& Operation::check(Type type, std::initializer_list<Argument> arguments,
                                bool in_place) const {
  const std::span list(arguments);
  const auto refuse_kinds = [&] {
    refuse(name_, "the arguments do not match \"{}\"", signature());
  };
  if (list.size() != signature_.size) refuse_kinds();
  const Tensor* first = nullptr;
  const Tensor* last = nullptr;
  for (std::size_t i = 0; i < list.size(); ++i) {
    const ArgumentKind kind = signature_.kinds[i];
    const Tensor* tensor = list[i].tensor_;
    if ((tensor != nullptr) != is_buffer(kind) || list[i].is_real_ != (kind == ArgumentKind::real))
      refuse_kinds();
    if (tensor == nullptr) continue;
    if (first == nullptr) first = tensor;
    last = tensor;
    if (tensor->runtime() != first->runtime()) {
      const auto place = [](const Tensor* of) {
        const Settings& settings = of->runtime().settings();
        return fmt::format("{} on {}:{}", describe(*of), settings.backend, settings.device);
      };
      refuse(name_, "{} and {} belong to two different Envs", place(first), place(tensor));
    }
    for (std::size_t j = 0; j < i; ++j) {
      const Tensor* other = list[j].tensor_;
      const int reads =
          int{kind == ArgumentKind::read} + int{signature_.kinds[j] == ArgumentKind::read};
      if (other == nullptr || reads == 2 || !other->buffer().overlaps(tensor->buffer())) continue;
      if (in_place && reads == 1 && other->buffer() == tensor->buffer()) continue;
      refuse(name_, "{} and {} overlap, and one of them is written", describe(*other),
             describe(*tensor));
    }
  }
  if (first == nullptr) refuse(name_, "an operation needs at least one tensor");
  if ((entry_->types & LKS_BIT(static_cast<int>(type))) == 0) {
    refuse(name_, "it works on {}, not on {}, as in {}. Cast the tensor first.",
           names_of(entry_->types), to_string(type),
           describe(last->type() == type ? *last : *first));
  }
  return first->runtime();
}

void Operation::operator()(Type type, std::initializer_list<Argument> arguments,
                           bool in_place) const {
  const Runtime& runtime = check(type, arguments, in_place);
  if (detail::attachment<Extension>(runtime).table != table_) {
    refuse(name_, "it is not an operation of the {} backend, which its tensors are on",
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
  detail::submit(
      runtime, {name_, detail::Lane::compute, std::span(uses).first(count), detail::task_of(call)});
}

}  // namespace lockstep
