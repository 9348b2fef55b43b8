#include "states/state_codec.hpp"

#include <cmath>

#include "checks.hpp"

namespace lockstep::detail {
namespace {

constexpr int kMostDepth = 128;

void check_text(const std::string& text, const std::string& path) {
  try {
    std::ignore = Json(text).dump();
  } catch (const Json::type_error&) {
    refuse("State", "text at \"{}\" is not UTF-8. Keep other bytes in a tensor of u8.", path);
  }
}

// NOLINTBEGIN(misc-no-recursion): as deep as the state, which is limited.
struct Encoder {
  NamedTensors* tensors;  // Null for plain JSON.
  std::string path{};
  int depth = 0;

  [[nodiscard]] Json inner(const State& state, const std::string& key) const {
    if (depth > kMostDepth / 2) refuse("State", "it is nested more than {} deep", kMostDepth / 2);
    return state.visit(
        Encoder{tensors, path.empty() ? key : fmt::format("{}/{}", path, key), depth + 1});
  }

  Json operator()(std::monostate /*nothing*/) const { return {}; }
  Json operator()(std::integral auto number) const { return number; }

  Json operator()(double real) const {
    if (std::isfinite(real) || tensors == nullptr) return real;
    return {{"$real", std::isnan(real) ? "nan" : real > 0 ? "inf" : "-inf"}};
  }

  Json operator()(const std::string& text) const {
    if (tensors != nullptr) check_text(text, path);
    return text;
  }

  Json operator()(const Tensor& tensor) const {
    if (tensors == nullptr) refuse("State::json", "\"{}\" is a tensor", path);
    std::string name = path;
    while (name == "__metadata__" || !tensors->emplace(name, tensor).second) name += '~';
    return {{"$tensor", name}};
  }

  Json operator()(const State::List& items) const {
    Json json = Json::array();
    for (const State& item : items) json.push_back(inner(item, std::to_string(json.size())));
    return json;
  }

  Json operator()(const State::Map& members) const {
    Json json = Json::object();
    for (const auto& [key, member] : members) {
      if (tensors != nullptr) check_text(key, path);
      json[std::string(tensors != nullptr && key.starts_with('$') ? "$" : "").append(key)] =
          inner(member, key);
    }
    return json;
  }
};

State to_state(const Json& json, const NamedTensors* tensors) {
  if (json.is_null()) return {};
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return json.get<std::uint64_t>();
  if (json.is_number_integer()) return json.get<std::int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_array()) {
    State::List items;
    for (const Json& item : json) items.push_back(to_state(item, tensors));
    return items;
  }
  if (tensors != nullptr && json.contains("$tensor")) return tensors->at(json["$tensor"]);
  if (tensors != nullptr && json.contains("$real"))
    return std::stod(json["$real"].get<std::string>());
  State::Map members;
  for (const auto& [key, member] : json.items())
    members.emplace(key.substr(tensors != nullptr && key.starts_with('$') ? 1 : 0),
                    to_state(member, tensors));
  return members;
}
// NOLINTEND(misc-no-recursion)

}  // namespace

Json encode(const State& state, NamedTensors& tensors) { return state.visit(Encoder{&tensors}); }
State decode(const Json& json, const NamedTensors& tensors) { return to_state(json, &tensors); }
Json plain_json(const State& state) { return state.visit(Encoder{nullptr}); }
State from_plain_json(const Json& json) { return to_state(json, nullptr); }

// The parser's own callback could count the depth, but takes quadratic time on a large object.
Json parse_json(std::string_view text) {
  int depth = 0;
  bool is_quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') is_quoted = !is_quoted;
    if (is_quoted) {
      i += text[i] == '\\' ? 1 : 0;
    } else if (text[i] == '[' || text[i] == '{') {
      if (++depth > kMostDepth)
        throw std::invalid_argument(fmt::format("it is nested more than {} deep", kMostDepth));
    } else if (text[i] == ']' || text[i] == '}') {
      --depth;
    }
  }
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // It starts with the exception's own name.
    throw std::invalid_argument(std::string(message.substr(message.find("] ") + 2, 200)));
  }
}

}  // namespace lockstep::detail
