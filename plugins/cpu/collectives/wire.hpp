// Carries frames of bytes to the ranks of other hosts, in order for each.
//
// Gloo does it, from a library of its own beside the plugin, which only a job that needs it loads.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include <lockstep/plugin/abi.h>

namespace lockstep::cpu {

using Bytes = std::span<const std::byte>;

// Its destructor drops what has not arrived.
class Wire {
 public:
  // Both functions are called on a thread that serves that peer alone.
  struct Setup {
    const lks_group& group;
    std::size_t longest_frame;
    std::function<void(int peer, Bytes frame)> receive;
    std::function<void(int peer)> lose;  // After its last frame.
  };

  Wire() = default;
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  virtual ~Wire() = default;

  // `receive` and `lose` are called only between these two.
  virtual void start() = 0;
  virtual void stop() noexcept = 0;

  // Copies both parts into one frame, and returns at once. Thread-safe.
  virtual void send(int peer, Bytes head, Bytes body) noexcept = 0;
};

}  // namespace lockstep::cpu

// Called by all ranks together. The caller owns the result, which is null after an error.
extern "C" [[gnu::visibility("default")]] lockstep::cpu::Wire* lks_open_wire(
    const lockstep::cpu::Wire::Setup& setup, lks_error* error);
