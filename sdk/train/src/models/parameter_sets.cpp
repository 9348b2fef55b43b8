#include "models/parameter_sets.hpp"

#include <fmt/format.h>

#include <cmath>

#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>

namespace lockstep::detail {

Parameters tensors_in(const State& map) {
  Parameters tensors;
  for (const auto& [name, member] : map.as<State::Map>())
    tensors.emplace(name, member.as<Tensor>());
  return tensors;
}

void check_fit(const Parameters& parameters, const Parameters& values) {
  const auto look = [](const Parameters& set, const std::string& name) {
    return set.contains(name) ? describe(set.at(name)) : "missing";
  };
  for (const Parameters* set : {&parameters, &values}) {
    for (const auto& [name, tensor] : *set) {
      if (look(parameters, name) == look(values, name)) continue;
      throw Error(
          ErrorCode::invalid_setting,
          fmt::format("the model differs: \"{}\" is {} in this one, but {} in the saved one", name,
                      look(parameters, name), look(values, name)));
    }
  }
}

// An infinity or a NaN anywhere reaches a tensor's sum.
std::map<std::string, bool> not_finite(const Parameters& parameters) {
  if (parameters.empty()) return {};
  const auto wide = [](const Tensor& x) {
    return x.type() == Type::f32 || x.type() == Type::f64 ? x : cast(x, Type::f32);
  };
  const Tensor sums =
      zeros(parameters.begin()->second.runtime(), {std::ssize(parameters)}, Type::f64);
  for (std::int64_t place = 0; const auto& [name, parameter] : parameters) {
    cast(sum(wide(parameter)), Type::f64, into(sums[place++]));
  }
  std::map<std::string, bool> names;
  for (auto parameter = parameters.begin(); const double total : sums.to_vector<double>()) {
    if (!std::isfinite(total))
      names[parameter->first] =
          std::isnan(cast(max(wide(parameter->second)), Type::f64).item<double>());
    ++parameter;
  }
  return names;
}

Parameters widened(Parameters values, const Parameters& parameters) {
  for (auto& [name, value] : values) {
    const auto own = parameters.find(name);
    const bool is_narrow = value.type() == Type::f16 || value.type() == Type::bf16;
    if (own == parameters.end() || !is_narrow) continue;
    if (const Type type = own->second.type(); type == Type::f32 || type == Type::f64)
      value = cast(copy(value), type);
  }
  return values;
}

void check_same_on_all_ranks(const Communicator& world, const Parameters& parameters) {
  if (world.size() == 1) return;
  const Tensor own = empty(world.runtime(), {std::ssize(parameters)}, Type::f64);
  // Another library's parameter need not be aligned, but its copy is.
  for (std::int64_t place = 0; const auto& [name, parameter] : parameters)
    sum(cast(copy(parameter), Type::f64), into(own[place++]));
  const auto all = world.all_gather(own).to_vector<double>();
  for (std::size_t i = parameters.size(); i < all.size(); ++i) {
    const std::size_t place = i % parameters.size();
    if (all[i] == all[place] || (std::isnan(all[i]) && std::isnan(all[place]))) continue;
    throw Error(ErrorCode::invalid_setting,
                fmt::format("ranks 0 and {} have different values of \"{}\". Give all ranks the "
                            "same optimiser, and change parameters on all of them alike.",
                            i / parameters.size(), std::next(parameters.begin(), place)->first));
  }
}

}  // namespace lockstep::detail
