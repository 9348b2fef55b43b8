// The launcher's own messages. A reader that has stopped reading must not keep it from its work.
#pragma once

#include <chrono>
#include <cstdio>
#include <future>
#include <string>
#include <utility>

namespace lockstep::cli {

// Ready once all that has been said is written.
inline std::shared_future<void> latest_said;

// For one thread. Not with fmt::print, which would throw if standard error is closed.
inline void say(const std::string& text) {
  latest_said = std::async(std::launch::async, [earlier = latest_said, text]() mutable {
    if (earlier.valid()) std::exchange(earlier, {}).wait();
    std::fprintf(stderr, "lockstep: %s\n", text.c_str());
  });
  latest_said.wait_for(std::chrono::milliseconds(200));
}

}  // namespace lockstep::cli
