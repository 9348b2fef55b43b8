#include <array>

#include <lockstep/creation.hpp>
#include <lockstep/state.hpp>

#include "checks.hpp"
#include "states/pieces.hpp"
#include "states/state_codec.hpp"

namespace lockstep {
namespace {

Tensor moved(const Tensor& tensor, const Runtime& runtime) {
  if (tensor.runtime() == runtime) return copy(tensor);
  Tensor result = empty(runtime, tensor.shape(), tensor.type());
  std::size_t done = 0;
  detail::read_in_pieces(tensor.buffer(), [&](std::span<const std::byte> piece) {
    runtime.write(result.buffer().slice(done, piece.size()), piece);
    done += piece.size();
  });
  return result;
}

}  // namespace

void State::refuse_as(const State& wanted) const {
  constexpr std::array kKinds{"nothing",        "a flag",        "a whole number",
                              "a whole number", "a real number", "text",
                              "a tensor",       "a list",        "a map"};
  const std::string_view own = kKinds.at(value_.index());
  const std::string_view other = kKinds.at(wanted.value_.index());
  if (own == other) detail::refuse("State", "{} does not fit the type that it is taken as", json());
  detail::refuse("State", "it holds {}, and not {}", own, other);
}

State& State::operator[](std::string_view key) {
  if (is_null()) value_ = Map();
  auto* members = std::get_if<Map>(&value_);
  if (members == nullptr) refuse_as(Map());
  const auto found = members->find(key);
  return found != members->end() ? found->second : (*members)[std::string(key)];
}

const State* State::find(std::string_view key) const {
  if (is_null()) return nullptr;
  const Map& members = as<Map>();
  const auto found = members.find(key);
  return found != members.end() ? &found->second : nullptr;
}

const State& State::at(std::string_view key) const {
  if (const State* member = find(key)) return *member;
  std::string keys;
  if (!is_null()) {
    for (const auto& [name, member] : as<Map>()) keys.append(keys.empty() ? "" : ", ").append(name);
  }
  detail::refuse("State", "it has no \"{}\". It has: {}", key, keys.empty() ? "nothing" : keys);
}

void State::push_back(State item) {
  if (is_null()) value_ = List();
  auto* items = std::get_if<List>(&value_);
  if (items == nullptr) refuse_as(List());
  items->push_back(std::move(item));
}

State State::to(const Runtime& runtime) const {  // NOLINT(misc-no-recursion)
  if (const auto* tensor = std::get_if<Tensor>(&value_)) return moved(*tensor, runtime);
  State result = *this;
  if (auto* items = std::get_if<List>(&result.value_)) {
    for (State& item : *items) item = item.to(runtime);
  } else if (auto* members = std::get_if<Map>(&result.value_)) {
    for (auto& [key, member] : *members) member = member.to(runtime);
  }
  return result;
}

std::string State::json() const {
  return detail::plain_json(*this).dump(-1, ' ', false, detail::Json::error_handler_t::replace);
}

State State::from_json(std::string_view text) {
  try {
    return detail::from_plain_json(detail::parse_json(text));
  } catch (const std::invalid_argument& error) {
    detail::refuse("State::from_json", "{}", error.what());
  }
}

}  // namespace lockstep
