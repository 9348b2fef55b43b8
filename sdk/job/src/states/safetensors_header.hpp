// Parses the JSON of a safetensors header, with no tree of all its values in memory.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::detail {

// What the header says of a tensor. A field is missing also if it is of the wrong kind.
struct HeaderFields {
  using Sizes = std::optional<std::vector<std::int64_t>>;

  std::string name;
  std::optional<std::string> dtype{};
  Sizes shape{};
  Sizes data_offsets{};
};

// Calls `take` for each tensor, and overwrites the text. Throws std::invalid_argument.
void parse_header(std::string& text, const std::function<void(const HeaderFields&)>& take);

}  // namespace lockstep::detail
