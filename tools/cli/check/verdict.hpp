// How the process that runs one check tells its parent the result, even if the plugin ends it.
#pragma once

#include <fmt/format.h>

#include <chrono>
#include <string_view>

namespace lockstep::check {

// A line of the child's output that starts with this goes on with a status, a space and a reason.
inline constexpr std::string_view kVerdictMark = "lockstep check: ";
inline constexpr std::string_view kPass = "pass";
inline constexpr std::string_view kFail = "fail";
inline constexpr std::string_view kNotSupported = "not-supported";

void report(std::string_view status, std::string_view reason);

// Reports, and ends the process at once: a plugin that has failed may not survive being closed.
[[noreturn]] void conclude(std::string_view status, std::string_view reason);

template <class... Values>
[[noreturn]] void fail(fmt::format_string<Values...> format, Values&&... values) {
  conclude(kFail, fmt::format(format, std::forward<Values>(values)...));
}

// Names the entry that is being called, for the report of a crash or a hang. The text is static.
void entering(const char* entry) noexcept;

// From now on, a crash, or still running after this long, is reported as a failure.
void watch(std::chrono::seconds patience);

}  // namespace lockstep::check
