// Keeps a thread's floating-point mode from reaching the instructions that it happens to run.
#pragma once

#include <cfenv>

namespace lockstep::os {

// Rounds to nearest and keeps subnormals, whatever the user or -ffast-math has set.
class DefaultFloatMode {
 public:
  DefaultFloatMode() noexcept : was_default_(is_default()) {
    if (was_default_) return;
    fegetmode(&saved_);
    fesetmode(FE_DFL_MODE);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() {
    if (was_default_) {
      restore();
    } else {
      fesetmode(&saved_);
    }
  }

  // After a user's function, which may have changed the mode.
  static void restore() noexcept {
    if (!is_default()) fesetmode(FE_DFL_MODE);
  }

 private:
  // Looking costs much less than setting.
  static bool is_default() noexcept {
#if defined(__x86_64__)
    constexpr unsigned kRaisedFlags = 0x3F;
    unsigned short x87 = 0;
    asm volatile("fnstcw %0" : "=m"(x87));
    return x87 == 0x37F && (__builtin_ia32_stmxcsr() & ~kRaisedFlags) == 0x1F80;
#else
    return false;
#endif
  }

  const bool was_default_;
  femode_t saved_{};
};

}  // namespace lockstep::os
