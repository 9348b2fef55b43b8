// Nested values, as in JSON, among which there may be tensors.
//
// Thread safety: as for std::vector. Threads may share const calls; a change needs the object
// alone.
#pragma once

#include <concepts>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include <lockstep/tensor.hpp>

namespace lockstep {

// Nothing, a flag, a whole number, a real one, text, a tensor, a list or a map:
//
//   State state{{"step", 12}, {"field", tensor}};
//   state["solver"]["residual"] = 0.5;
//   const auto step = state.at("step").as<int>();
//
// A value type, but copies refer to the same tensors.
// NOLINTBEGIN(misc-no-recursion): a state is a tree.
class State {
 public:
  using List = std::vector<State>;
  using Map = std::map<std::string, State, std::less<>>;

  State() = default;
  State(std::initializer_list<Map::value_type> members) : value_(Map(members)) {}

  // NOLINTBEGIN(google-explicit-constructor): these convert the items of a list.
  State(double real) : value_(real) {}
  State(const char* text) : value_(std::string(text)) {}
  State(std::string text) : value_(std::move(text)) {}
  State(Tensor tensor) {
    if (tensor) value_ = std::move(tensor);
  }
  State(List list) : value_(std::move(list)) {}
  State(Map map) : value_(std::move(map)) {}
  template <class T>
  State(const std::map<std::string, T>& map) : value_(Map(map.begin(), map.end())) {}
  template <std::integral Integer>
  State(Integer number) {
    if constexpr (std::same_as<Integer, bool>) {
      value_ = number;
    } else if (std::in_range<std::int64_t>(number)) {
      value_ = static_cast<std::int64_t>(number);
    } else {
      value_ = static_cast<std::uint64_t>(number);
    }
  }
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] bool is_null() const noexcept { return value_.index() == 0; }

  // T is bool, a number type, std::string, Tensor, List or Map. Throws if it holds
  // something else, or a number that does not fit.
  template <class T>
  [[nodiscard]] std::conditional_t<std::is_arithmetic_v<T>, T, const T&> as() const {
    if constexpr (std::integral<T> && !std::same_as<T, bool>) {
      if (const auto* own = std::get_if<std::int64_t>(&value_); own && std::in_range<T>(*own))
        return static_cast<T>(*own);
      if (const auto* own = std::get_if<std::uint64_t>(&value_); own && std::in_range<T>(*own))
        return static_cast<T>(*own);
      refuse_as(State(0));
    } else if constexpr (std::same_as<T, float>) {
      return static_cast<float>(as<double>());
    } else {
      if (const T* own = std::get_if<T>(&value_)) return *own;
      if constexpr (std::same_as<T, double>) {
        if (const auto* own = std::get_if<std::int64_t>(&value_)) return static_cast<double>(*own);
      }
      State wanted;
      wanted.value_ = T{};
      refuse_as(wanted);
    }
  }

  // The members of a map, which a null state becomes when it gets one. For a missing key, find
  // gives null, and at throws with the keys that there are.
  State& operator[](std::string_view key);
  [[nodiscard]] const State* find(std::string_view key) const;
  [[nodiscard]] const State& at(std::string_view key) const;

  // The items of a list, which a null state becomes likewise.
  void push_back(State item);

  // A copy with tensors of its own, on any Env and backend.
  [[nodiscard]] State to(const Runtime& runtime) const;

  // Plain JSON, which has no tensors. A real that is not finite becomes null.
  [[nodiscard]] std::string json() const;
  [[nodiscard]] static State from_json(std::string_view text);

  // Calls visitor with std::monostate, bool, std::int64_t, std::uint64_t, or another type above.
  template <class Visitor>
  decltype(auto) visit(const Visitor& visitor) const {
    return std::visit(visitor, value_);
  }

 private:
  [[noreturn]] void refuse_as(const State& wanted) const;

  std::variant<std::monostate, bool, std::int64_t, std::uint64_t, double, std::string, Tensor, List,
               Map>
      value_;
};
// NOLINTEND(misc-no-recursion)

}  // namespace lockstep
