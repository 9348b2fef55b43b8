// What connects the simulated GPUs of several processes: a stream of bytes for each pair of ranks.
// It knows nothing of messages or of a peer's death, so ranks that disagree get garbage or hang.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <string>
#include <vector>

namespace sim {

struct Transfer {
  bool sends;
  std::byte* data;
  std::size_t bytes;
  int peer;
};

// It lies in shared memory, and starts as zeros.
class Fabric {
 public:
  static constexpr int kMostRanks = 16;

  // Makes one, and returns the path by which any process can attach it.
  [[nodiscard]] static std::string create();
  [[nodiscard]] static Fabric* attach(const char* path);
  // Ends the path, if this process has made it.
  static void unlink(const std::string& path);

  // Moves all at once, but those to or from one peer in order. Ends early if `aborted` is set.
  void move(int rank, bool as_messages, std::vector<Transfer> transfers,
            const std::atomic<bool>& aborted);

  std::array<std::atomic<int>, kMostRanks> devices;  // 1 + each rank's, once it has come.

  // By rank and peer, the ways that each of its handshakes connects: 1 for sending, 2 for
  // receiving.
  std::array<std::array<std::array<std::atomic<int>, 2>, kMostRanks>, kMostRanks> handshakes;

 private:
  struct Pipe {
    std::atomic<std::size_t> written;
    std::atomic<std::size_t> read;
    std::array<std::byte, 32 << 10> ring;

    std::size_t advance(const Transfer& transfer);
  };

  // Messages have buffers of their own, so a small one may wait there during a collective.
  std::array<std::array<std::array<Pipe, kMostRanks>, kMostRanks>, 2> pipes_;
};

}  // namespace sim
