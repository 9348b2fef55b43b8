// Takes a cache line from another core ahead of time.
#pragma once

namespace lockstep::os {

inline void prefetch_to_write(const void* address) noexcept {
#if defined(__x86_64__)
  asm("prefetchw (%0)" : : "r"(address));  // The builtin would only read, without -mprfchw.
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace lockstep::os
