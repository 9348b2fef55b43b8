// Frozen at version 1: never edit this copy to follow a change.
//
// Reads an operation's signature, such as "write y, read x, int count".
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace lockstep::plugin::detail {

enum class ArgumentKind : std::uint8_t { read, write, update, integer, real };

inline constexpr std::size_t kMaxArguments = 16;

struct Signature {
  std::array<ArgumentKind, kMaxArguments> kinds{};
  std::size_t size = 0;

  friend constexpr bool operator==(const Signature&, const Signature&) = default;
};

// Empty if the text is no signature.
constexpr std::optional<Signature> parse_signature(std::string_view text) {
  constexpr std::array<std::string_view, 5> kWords{"read", "write", "update", "int", "real"};
  Signature signature;
  while (!text.empty()) {
    text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
    const std::string_view argument = text.substr(0, text.find(','));
    const auto* word = std::ranges::find(kWords, argument.substr(0, argument.find(' ')));
    if (word == kWords.end() || signature.size == kMaxArguments) return std::nullopt;
    signature.kinds[signature.size++] = static_cast<ArgumentKind>(word - kWords.begin());
    text.remove_prefix(std::min(argument.size() + 1, text.size()));
  }
  return signature;
}

}  // namespace lockstep::plugin::detail
