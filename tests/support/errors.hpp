// Expectations about Lockstep's errors.
#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

#include <lockstep/error.hpp>

namespace lockstep::test {

inline testing::AssertionResult has_all(const std::string& text,
                                        std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (text.find(part) == std::string::npos)
      return testing::AssertionFailure() << '"' << part << "\" is not in: " << text;
  }
  return testing::AssertionSuccess();
}

inline testing::AssertionResult throws(const std::function<void()>& call, ErrorCode code,
                                       std::initializer_list<std::string_view> parts) {
  try {
    call();
  } catch (const Error& error) {
    if (error.code() == code) return has_all(error.what(), parts);
    return testing::AssertionFailure()
           << "code " << static_cast<int>(error.code()) << ": " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace lockstep::test

// EXPECT_ERROR(expression, code, parts of the message...)
#define EXPECT_ERROR(expression, code, ...)                                    \
  EXPECT_TRUE(::lockstep::test::throws([&] { static_cast<void>(expression); }, \
                                       ::lockstep::ErrorCode::code, {__VA_ARGS__}))

#define EXPECT_STATUS(outcome, expected)                            \
  do {                                                              \
    const auto& checked_outcome = (outcome);                        \
    EXPECT_EQ(checked_outcome.status, expected) << checked_outcome; \
  } while (false)
