// What a health check finds.
#pragma once

#include <string>
#include <vector>

namespace lockstep::cli {

struct Finding {
  // A note is shown, and blames nothing.
  enum class Status { ok, note, unknown, fault };

  std::string check;
  Status status;
  std::string detail;
  std::string device{};  // The identity of the one that it concerns, if any.
};

using Findings = std::vector<Finding>;

[[nodiscard]] inline const char* to_string(Finding::Status status) {
  return status == Finding::Status::ok        ? "ok"
         : status == Finding::Status::note    ? "note"
         : status == Finding::Status::unknown ? "unknown"
                                              : "fault";
}

}  // namespace lockstep::cli
