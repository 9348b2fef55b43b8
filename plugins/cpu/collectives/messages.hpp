// Send, receive, and both at once.
//
// Protocol. A message is its Call and then its bytes, through the pipe of its pair of ranks. Only
// the sender moves `written` and only the receiver `read`. A send is done once its last byte is in
// the pipe, so a small one does not wait for the receiver.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>

#include <lockstep/plugin/collectives.hpp>

#include "collectives/group.hpp"

namespace lockstep::cpu {

class Messages final : public plugin::Request {
 public:
  Messages(Group& group, const lks_collective& collective);

  [[nodiscard]] int test() override;
  void wait(std::chrono::nanoseconds limit) noexcept override;

 private:
  struct Transfer {
    int peer;
    Pipe* pipe;
    collectives::Call call;
    std::byte* data;
    std::size_t size;      // With the Call.
    std::size_t done = 0;  // Likewise.

    [[nodiscard]] bool is_send() const { return call.kind == LKS_SEND; }

    // How many bytes can move now. A Call moves only whole.
    [[nodiscard]] std::size_t movable() const;
  };

  [[nodiscard]] bool advance(Transfer& transfer);
  void check_absent();

  Group& group_;
  std::array<std::optional<Transfer>, 2> transfers_;  // Empty once done.
  Watch watch_;
};

}  // namespace lockstep::cpu
