// The exceptions that Lockstep throws.
//
// Thread safety: an error does not change, so threads may share it.
#pragma once

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>

#include <lockstep/plugin/abi.h>

namespace lockstep {

enum class ErrorCode : std::uint8_t {
  invalid_argument,  // A call was wrong, and has changed nothing.
  invalid_setting,
  unsupported,
  out_of_memory,
  no_device,
  device_lost,
  timeout,
  peer_failed,
  aborted,
  bad_file,
  failed,   // Anything else, such as the exception of a host function.
  stopped,  // No failure: the job has saved its state and stopped, as it was asked to.
};

class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, int rank = -1)
      : std::runtime_error(message), code_(code), rank_(rank) {}

  // What a plugin reported, after `context` and a colon unless that is empty.
  Error(const lks_error& reported, std::string_view context);

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

  // The rank that caused the error, or -1.
  [[nodiscard]] int rank() const noexcept { return rank_; }

 private:
  ErrorCode code_;
  int rank_;
};

// An instruction failed. Thrown where its result, or one that depends on it, is awaited.
class InstructionError : public Error {
 public:
  InstructionError(std::string instruction, std::exception_ptr cause);

  [[nodiscard]] const std::string& instruction() const noexcept { return instruction_; }

  // What the instruction threw.
  [[nodiscard]] const std::exception_ptr& cause() const noexcept { return cause_; }

 private:
  std::string instruction_;
  std::exception_ptr cause_;
};

// Any exception as an Error, with its message and the nearest code.
[[nodiscard]] Error as_error(const std::exception_ptr& exception);

// The exit status of a job that has saved its state and stopped on request.
inline constexpr int kStoppedStatus = 75;

// The status that a program should exit with: 2 for a wrong setting, 75 once stopped, else 1.
[[nodiscard]] int exit_status(const std::exception& error) noexcept;

}  // namespace lockstep
