// What users type: variables, numbers, and names that may be misspelt. None follows the locale.
#pragma once

#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::os {

[[nodiscard]] std::string trimmed(std::string_view text);
[[nodiscard]] std::string lower_case(std::string text);
[[nodiscard]] std::string upper_case(std::string text);

// Trimmed, and empty if it is not set.
[[nodiscard]] std::string variable(const char* name);

// Nothing unless all of the text is such a number.
template <class Number>
[[nodiscard]] std::optional<Number> parse(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc{} && end == text.end() ? std::optional(number) : std::nullopt;
}

// ` Did you mean "cuda"?` for the nearest of the names, or nothing if none is near.
[[nodiscard]] std::string did_you_mean(std::string_view given,
                                       const std::vector<std::string>& names);

}  // namespace lockstep::os
