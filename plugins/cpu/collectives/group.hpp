// What the ranks of a communicator share: a doorbell, their fate, and the areas that carry data.
//
// Protocol. A rank publishes data with a sequentially consistent store to a counter, and then rings
// the doorbell. A rank that misses data reads the counter once more after it has seen that the
// sender has left or died, so data that was sent in time always counts.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <lockstep/collectives/call.hpp>
#include <lockstep/os/doorbell.hpp>
#include <lockstep/plugin/error.hpp>

#include "collectives/segment.hpp"

namespace lockstep::cpu {

// What one rank offers in one round of a collective. A few bytes share the counter's cache line.
struct alignas(128) Slot {
  static constexpr std::size_t kBytes = std::size_t{64} << 10U;

  std::atomic<std::uint64_t> round;  // The latest that this slot has carried, counted from 1.
  collectives::Call call;
  alignas(32) std::array<std::byte, kBytes + 32> bytes;

  [[nodiscard]] std::byte* data(std::size_t size) { return bytes.data() + (size <= 32 ? 0 : 32); }
};

// A ring of bytes from one rank to another. The counters only rise.
struct Pipe {
  static constexpr std::size_t kBytes = std::size_t{128} << 10U;

  alignas(128) std::atomic<std::uint64_t> written;
  alignas(128) std::atomic<std::uint64_t> read;
  alignas(128) std::array<std::byte, kBytes> bytes;

  // Each copies at its end of the ring, and then publishes that. The bytes or the room are there.
  void put(std::span<const std::byte> from);
  void take(std::span<std::byte> to);
};

struct Cause {
  std::int32_t reporter;
  std::uint64_t collected;  // The last round that all ranks had posted, as far as it had seen.
  lks_error error;
};

struct Member {
  std::atomic<std::int32_t> left;
  Cause cause;  // Written at most once, before it can become the verdict.
  std::array<Slot, 2> slots;
};

class Mirror;

class Group {
 public:
  static constexpr int kMostRanks = 1024;

  explicit Group(const lks_group& group);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();  // Leaves.

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] std::chrono::duration<double> timeout() const { return timeout_; }

  [[nodiscard]] os::Doorbell& doorbell() const { return header_.doorbell; }
  [[nodiscard]] Slot& slot(int rank, std::uint64_t round) const {
    return members_[rank]->slots[round % 2];
  }
  [[nodiscard]] Pipe& pipe(int from, int to) const { return pipes_[from * size_ + to]; }

  [[nodiscard]] std::uint64_t next_round() { return ++round_; }

  // Publishes this rank's slot. Of that or of its outbox, each peer needs only the bytes shown to
  // it.
  void show(int peer, const std::byte* data, std::size_t size) {
    if (mirror_) attach(peer, {data, size});
  }
  void post(std::uint64_t round, const collectives::Call& call);

  void write_pipe(int to, std::span<const std::byte> bytes);
  void read_pipe(int from, std::span<std::byte> bytes);

  // Each pair of ranks has two mailboxes, and swaps them in each round that uses them: a rank
  // refills the one that it has just read. Its cache then owns those lines already, which makes a
  // round three times as fast between cores that share no cache.
  [[nodiscard]] std::size_t mailbox_bytes() const { return mailbox_bytes_; }
  [[nodiscard]] std::byte* first_mailbox() const { return mailboxes_; }
  [[nodiscard]] std::byte* outbox(int peer) const { return mailbox(rank_, peer); }
  [[nodiscard]] std::byte* inbox(int peer) const { return mailbox(peer, rank_); }
  void swap_mailboxes() { swapped_ = !swapped_; }

  [[nodiscard]] bool has_left(int rank) const { return members_[rank]->left.load() != 0; }
  [[nodiscard]] bool is_alive(int rank) const;
  [[nodiscard]] bool is_remote(int rank) const;

  // Fails the communicator on every rank, unless an earlier cause has. Thread-safe.
  void fail(lks_status code, std::string_view message, int culprit) noexcept;
  void adopt_failure(const Cause& cause) noexcept;
  [[nodiscard]] bool has_failed() const { return header_.verdict.load() != 0; }
  [[noreturn]] void throw_first_cause() const;

  // A round that one rank has completed must complete on all, even if its failure overtakes a post.
  void note_collected() { collected_.store(round_, std::memory_order_relaxed); }
  [[nodiscard]] bool has_failed_before(std::uint64_t round) const {
    return has_failed() && first_cause().collected < round;
  }

  [[noreturn]] void raise(const plugin::Error& error) {
    fail(error.code, error.what(), error.rank);
    throw_first_cause();
  }

 private:
  struct alignas(128) Header {
    os::Doorbell doorbell;
    alignas(128) std::atomic<std::int32_t> verdict;  // 1 + the rank whose cause came first, or 0.
  };

  void attach(int peer, std::span<const std::byte> bytes);
  void spread_verdict() noexcept;
  [[nodiscard]] const Cause& first_cause() const {
    return members_[header_.verdict.load() - 1]->cause;
  }

  [[nodiscard]] std::size_t segment_bytes() const;
  [[nodiscard]] std::byte* mailbox(int from, int to) const {
    return mailboxes_ + (swapped_ ? to * size_ + from : from * size_ + to) * mailbox_bytes();
  }

  const int rank_;
  const int size_;
  const std::chrono::duration<double> timeout_;
  const std::size_t mailbox_bytes_;
  const Segment segment_;
  Header& header_;
  Pipe* const pipes_;
  std::byte* const mailboxes_;
  std::vector<Member*> members_;
  std::uint64_t round_ = 0;
  std::atomic<std::uint64_t> collected_ = 0;
  bool swapped_ = false;
  std::atomic_flag has_cause_;
  std::unique_ptr<Mirror> mirror_;  // Null if all ranks are on this host.
};

// Notices that a peer whom one request waits for will never answer.
class Watch {
 public:
  void progress() { misses_ = 0; }

  // Starts a look at the absent peers. False if it is too early for one.
  [[nodiscard]] bool is_due(const Group& group);

  // Why the peer will never answer, or nothing while it still may.
  [[nodiscard]] std::optional<plugin::Error> verdict(const Group& group, int peer,
                                                     const collectives::Call& call) const;

 private:
  using Clock = std::chrono::steady_clock;

  int misses_ = 0;
  Clock::time_point since_;
  Clock::time_point looked_;
};

}  // namespace lockstep::cpu
