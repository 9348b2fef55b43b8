// Suggestions for a name that was not found.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace lockstep::detail {

// ` Did you mean "cuda"?` for the nearest of the names, or nothing if none is near.
[[nodiscard]] std::string did_you_mean(std::string_view given, std::span<const std::string> names);

}  // namespace lockstep::detail
