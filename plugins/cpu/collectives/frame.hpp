// What travels between the ranks of two hosts: a head, and then a body. Nothing in it is trusted.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <lockstep/collectives/call.hpp>

namespace lockstep::cpu {

struct FrameHead {
  enum class Kind : std::uint64_t { slot, mailbox, written, read, failure, goodbye, heard_goodbye };

  Kind kind;
  std::uint64_t number = 0;  // A round, or a pipe's counter.
  std::uint64_t offset = 0;  // In the slot, or from the first mailbox.
  collectives::Call call{};
};

// What one peer's next frame may touch.
struct FrameLimits {
  std::size_t slot_bytes;
  std::size_t mailbox_bytes;
  std::array<std::uint64_t, 2> mailboxes;  // The offsets of the two that it shares with this rank.
  std::size_t pipe_room;                   // In the pipe from it.
  std::uint64_t read;                      // The counters of the pipe to it.
  std::uint64_t written;
  std::size_t cause_bytes;
};

// Why the frame must not be applied, or nothing.
[[nodiscard]] constexpr std::string_view flaw_in(const FrameHead& head, std::size_t body,
                                                 const FrameLimits& limits) {
  using enum FrameHead::Kind;
  const auto unless = [](bool holds, std::string_view flaw) { return holds ? "" : flaw; };
  switch (head.kind) {
    case slot:
      return unless(head.offset <= limits.slot_bytes && body <= limits.slot_bytes - head.offset,
                    "its bytes lie outside the slot");
    case mailbox:
      return unless(body == 0 ? head.offset == 0
                              : body <= limits.mailbox_bytes &&
                                    std::ranges::count(limits.mailboxes, head.offset) > 0,
                    "its bytes lie outside its mailbox");
    case written: return unless(body <= limits.pipe_room, "it would overflow the pipe");
    case read:
      return unless(head.number >= limits.read && head.number <= limits.written,
                    "its count of bytes read is impossible");
    case failure: return unless(body == limits.cause_bytes, "its error has the wrong size");
    case goodbye:
    case heard_goodbye: return "";
  }
  return "it is of no known kind";
}

}  // namespace lockstep::cpu
