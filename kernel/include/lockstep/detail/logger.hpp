// Writes the job's messages to standard error.
#pragma once

#include <string_view>

#include <lockstep/settings.hpp>

namespace lockstep::detail {

// Writes a line in one piece, so that the lines of several ranks do not mix.
void log(const Settings& settings, LogLevel level, std::string_view message) noexcept;

}  // namespace lockstep::detail
