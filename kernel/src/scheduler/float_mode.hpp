// Keeps a thread's floating-point mode from reaching the instructions that it happens to run.
#pragma once

#include <cfenv>

namespace lockstep::detail {

// Rounds to nearest and keeps subnormals, whatever the user or -ffast-math has set.
class DefaultFloatMode {
 public:
  DefaultFloatMode() noexcept {
    fegetmode(&saved_);
    fesetmode(FE_DFL_MODE);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { fesetmode(&saved_); }

 private:
  femode_t saved_;
};

}  // namespace lockstep::detail
