#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/detail/step_engine.hpp>
#include <lockstep/parameters.hpp>

#include "checks.hpp"
#include "models/parameter_sets.hpp"

namespace lockstep {
namespace {

Tensor empty_like(const Tensor& tensor) {
  return empty(tensor.runtime(), tensor.shape(), tensor.type());
}

}  // namespace

void merge(Parameters& parameters, const Parameters& more) {
  for (const auto& [name, tensor] : more) {
    const auto known = parameters.find(name);
    if (known != parameters.end() && known->second.buffer() != tensor.buffer()) {
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("two parameters are named \"{}\"", name));
    }
  }
  parameters.insert(more.begin(), more.end());
}

void assign(const Parameters& parameters, const Parameters& values) {
  detail::check_fit(parameters, values);
  for (const auto& [name, parameter] : parameters) {
    const Tensor& value = values.at(name);
    copy(value.runtime() == parameter.runtime() ? value
                                                : State(value).to(parameter.runtime()).as<Tensor>(),
         into(parameter));
  }
}

Gradients::Gradients(const Parameters& parameters) {
  for (const auto& [name, tensor] : parameters) entries_.emplace(name, Entry{tensor});
}

Gradients::Entry& Gradients::entry(const std::string& name) {
  const auto found = entries_.find(name);
  if (found == entries_.end())
    detail::refuse("gradients", "the model has no parameter named \"{}\"", name);
  return found->second;
}

void Gradients::add(const std::string& name, const std::function<void(const Tensor&)>& compute) {
  Entry& target = entry(name);
  if (!target.sum) target.sum = empty_like(target.parameter);
  const Tensor term = target.is_set ? empty_like(target.sum) : target.sum;
  compute(term);
  if (const Type wide = detail::summed_as(term.type()); target.is_set && wide != term.type()) {
    cast(lockstep::add(cast(target.sum, wide), cast(term, wide)), term.type(), into(target.sum));
  } else if (target.is_set) {
    lockstep::add(target.sum, term, into(target.sum));
  }
  target.is_set = true;
}

const Tensor& Gradients::of(const std::string& name) {
  Entry& target = entry(name);
  if (!target.sum) target.sum = empty_like(target.parameter);
  if (!target.is_set) fill(target.sum, 0);
  target.is_set = true;
  return target.sum;
}

void Gradients::clear() noexcept {
  for (auto& [name, target] : entries_) target.is_set = false;
}

}  // namespace lockstep
