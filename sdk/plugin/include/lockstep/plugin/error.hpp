// Turns a plugin's exceptions into the ABI's errors.
//
// Thread safety: any thread may call these. An ErrorSlot serves one call at a time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>

#include <lockstep/plugin/abi.h>

namespace lockstep::plugin {

// What a plugin throws. Any other exception becomes LKS_FAILED, or LKS_OUT_OF_MEMORY.
struct Error : std::runtime_error {
  Error(lks_status status, const std::string& message, int culprit = -1)
      : std::runtime_error(message), code(status), rank(culprit) {}

  [[nodiscard]] static Error lost_device(const std::string& message) {
    Error error(LKS_FAILED, message);
    error.device_lost = true;
    return error;
  }

  lks_status code;
  int rank;
  bool device_lost = false;
};

// Copies text into one of the ABI's fixed arrays, cutting it between two characters if need be.
template <std::size_t Size>
void copy_text(char (&to)[Size], std::string_view text) noexcept {  // NOLINT(*-avoid-c-arrays)
  std::size_t length = std::min(text.size(), Size - 1);
  const auto continues_character = [&](std::size_t at) {
    return at < text.size() && (static_cast<unsigned char>(text[at]) & 0xC0U) == 0x80U;
  };
  while (length > 0 && continues_character(length)) --length;
  text.copy(to, length);
  to[length] = '\0';
}

// Runs the body of an ABI entry.
template <class Body>
lks_status guard(lks_error* error, const Body& body) noexcept {
  const auto report = [error](lks_status code, const char* message) {
    error->code = code;
    copy_text(error->message, message);
    return code;
  };
  try {
    body();
    return LKS_OK;
  } catch (const Error& failure) {
    error->device_lost = failure.device_lost ? 1 : 0;
    error->rank = failure.rank;
    return report(failure.code, failure.what());
  } catch (const std::bad_alloc&) {
    return report(LKS_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& failure) {
    return report(LKS_FAILED, failure.what());
  } catch (...) {
    return report(LKS_FAILED, "unknown exception");
  }
}

// An error to pass to a call. Its message is left unset, because clearing it would cost more than
// many a call.
struct ErrorSlot : lks_error {
  ErrorSlot() noexcept {
    struct_size = sizeof(lks_error);
    code = LKS_OK;
    device_lost = 0;
    rank = -1;
    message[0] = '\0';
  }

  [[nodiscard]] std::string text() const {
    return {std::begin(message), std::ranges::find(message, '\0')};
  }
};

}  // namespace lockstep::plugin
