#include <fmt/format.h>

#include <cstring>
#include <new>
#include <utility>

#include <lockstep/error.hpp>

namespace lockstep {
namespace {

ErrorCode code_of(const lks_error& reported) {
  if (reported.device_lost != 0) return ErrorCode::device_lost;
  switch (reported.code) {
    case LKS_INVALID_ARGUMENT: return ErrorCode::invalid_argument;
    case LKS_INVALID_SETTING: return ErrorCode::invalid_setting;
    case LKS_UNSUPPORTED: return ErrorCode::unsupported;
    case LKS_OUT_OF_MEMORY: return ErrorCode::out_of_memory;
    case LKS_NO_DEVICE: return ErrorCode::no_device;
    case LKS_TIMEOUT: return ErrorCode::timeout;
    case LKS_PEER_FAILED: return ErrorCode::peer_failed;
    case LKS_ABORTED: return ErrorCode::aborted;
    default: return ErrorCode::failed;
  }
}

std::string message_of(const lks_error& reported, std::string_view context) {
  std::string_view text(reported.message, strnlen(reported.message, sizeof(reported.message)));
  if (text.empty()) text = "the plugin gave no reason";
  return context.empty() ? std::string(text) : fmt::format("{}: {}", context, text);
}

Error failure_of(std::string_view instruction, const Error& cause) {
  return {cause.code(), fmt::format("instruction \"{}\" failed: {}", instruction, cause.what()),
          cause.rank()};
}

}  // namespace

Error::Error(const lks_error& reported, std::string_view context)
    : Error(code_of(reported), message_of(reported, context), reported.rank) {}

InstructionError::InstructionError(std::string instruction, std::exception_ptr cause)
    : Error(failure_of(instruction, as_error(cause))),
      instruction_(std::move(instruction)),
      cause_(std::move(cause)) {}

Error as_error(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorCode::out_of_memory, "out of host memory"};
  } catch (const std::exception& error) {
    return {ErrorCode::failed, error.what()};
  } catch (...) {
    return {ErrorCode::failed, "an exception that is no std::exception"};
  }
}

int exit_status(const std::exception& error) noexcept {
  const auto* ours = dynamic_cast<const Error*>(&error);
  if (ours != nullptr && ours->code() == ErrorCode::stopped) return kStoppedStatus;
  return ours != nullptr && ours->code() == ErrorCode::invalid_setting ? 2 : 1;
}

}  // namespace lockstep
