// A State as JSON and named tensors, with nothing lost.
//
// A tensor is {"$tensor": NAME}, and a real that is not finite is {"$real": "nan"}, "inf" or
// "-inf". A key of the user's that starts with $ gets a second one.
#pragma once

#include <nlohmann/json.hpp>

#include <lockstep/state.hpp>

namespace lockstep::detail {

using Json = nlohmann::json;
using NamedTensors = std::map<std::string, Tensor>;

// A tensor's name is its path in the state, such as "model/fc1.weight".
[[nodiscard]] Json encode(const State& state, NamedTensors& tensors);
[[nodiscard]] State decode(const Json& json, const NamedTensors& tensors);

[[nodiscard]] Json plain_json(const State& state);
[[nodiscard]] State from_plain_json(const Json& json);

// Throws std::invalid_argument, also for nesting that could overflow the stack.
[[nodiscard]] Json parse_json(std::string_view text);

}  // namespace lockstep::detail
