#include "states.hpp"

#include <fmt/format.h>

#include "errors.hpp"
#include "module.hpp"

namespace lockstep::python {

// NOLINTBEGIN(misc-no-recursion): a state is a tree.

State state_of(nb::handle value) {
  if (value.is_none()) return {};
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::isinstance<nb::str>(value)) return nb::cast<std::string>(value);
  if (nb::isinstance<Tensor>(value)) return nb::cast<Tensor>(value);
  if (std::int64_t number = 0; nb::try_cast(value, number, false)) return number;
  if (nb::isinstance<nb::list>(value)) {
    State::List items;
    for (const nb::handle item : value) items.push_back(state_of(item));
    return items;
  }
  if (!nb::isinstance<nb::dict>(value))
    refuse(fmt::format("a state cannot hold a {}", kind_of(value)));
  State::Map members;
  for (const auto [key, member] : nb::borrow<nb::dict>(value))
    members.emplace(nb::cast<std::string>(key), state_of(member));
  return members;
}

nb::object value_of(const State& state) {
  return state.visit([]<class T>(const T& value) -> nb::object {
    if constexpr (std::is_same_v<T, State::List>) {
      nb::list items;
      for (const State& item : value) items.append(value_of(item));
      return items;
    } else if constexpr (std::is_same_v<T, State::Map>) {
      nb::dict members;
      for (const auto& [key, member] : value) members[nb::cast(key)] = value_of(member);
      return members;
    } else {
      return nb::cast(value, nb::rv_policy::copy);
    }
  });
}

// NOLINTEND(misc-no-recursion)

}  // namespace lockstep::python
