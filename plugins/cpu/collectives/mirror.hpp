// Makes the ranks of other hosts look like those of this one, so that the same code, and so the
// same order of arithmetic, serves both.
//
// Protocol. What a rank publishes for a peer on another host goes there as a frame, and a thread of
// the peer puts it where shared memory would have shown it, and rings the doorbell. No algorithm
// writes to a place before its reader is done with it, so that thread never has to wait.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "collectives/frame.hpp"
#include "collectives/group.hpp"
#include "collectives/wire.hpp"

namespace lockstep::cpu {

class Mirror {
 public:
  // Called by all ranks together.
  Mirror(Group& group, const lks_group& given);
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;

  // Says goodbye, and waits briefly until that has arrived: closing a socket drops what is unsent.
  ~Mirror();

  void start() { wire_->start(); }

  // This rank's copy of what a peer on another host has published. Null for one on this host.
  [[nodiscard]] Member* member(int rank) const { return peers_[rank].member.get(); }
  [[nodiscard]] bool is_lost(int rank) const { return peers_[rank].is_lost; }

  // Bytes of this rank's slot or of its outbox, which go to the peer with the next post.
  void attach(int peer, Bytes bytes) { peers_[peer].attached = bytes; }
  void post(std::uint64_t round);

  void write_pipe(int peer, Bytes bytes);
  void report_read(int peer);

  // Thread-safe.
  void report_failure(const Cause& cause) noexcept;

 private:
  using Head = FrameHead;

  struct Peer {
    std::unique_ptr<Member> member;
    Bytes attached;
    std::uint64_t reported_read = 0;
    std::atomic<bool> is_lost = false;
    std::atomic<bool> has_heard_goodbye = false;
  };

  void send(int peer, const Head& head, Bytes body = {}) noexcept;
  [[nodiscard]] FrameLimits limits_for(int peer) const;
  void receive(int peer, Bytes frame);

  Group& group_;
  std::vector<Peer> peers_;
  std::vector<int> remote_;
  std::unique_ptr<Wire> wire_;
};

}  // namespace lockstep::cpu
