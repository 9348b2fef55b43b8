// The wire, on Gloo's TCP transport.
//
// Gloo can only block on a buffer, so each peer has a thread that does, with several receives
// always posted. Nobody waits for a send: each frame says how many its sender has received, and
// those are then freed.
#include "collectives/wire.hpp"

#include <fmt/format.h>
#include <gloo/transport/context.h>
#include <gloo/transport/pair.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include <lockstep/os/blocked_signals.hpp>
#include <lockstep/os/own_descriptor.hpp>
#include <lockstep/plugin/host.hpp>

#include "transport/descriptors.hpp"

namespace lockstep::cpu {
namespace {

namespace transport = gloo::transport;
using os::BlockedSignals;  // Gloo would let a write to a dead peer raise SIGPIPE.

struct Prefix {
  std::uint64_t size;  // Of what follows.
  std::uint64_t received;
};

struct Frame {
  using Bytes = std::byte[];  // NOLINT(modernize-avoid-c-arrays): its pages stay untouched.

  Frame(transport::Context& context, std::size_t size)
      : bytes(std::make_unique_for_overwrite<Bytes>(sizeof(Prefix) + size)),
        buffer(context.createUnboundBuffer(bytes.get(), sizeof(Prefix) + size)) {}

  std::unique_ptr<Bytes> bytes;
  std::unique_ptr<transport::UnboundBuffer> buffer;
};

class GlooWire final : public Wire {
 public:
  explicit GlooWire(const Setup& setup)
      : longest_frame_(setup.longest_frame), receive_(setup.receive), lose_(setup.lose) {
    const lks_group& group = setup.group;
    const plugin::Store store(group.store);
    {
      const BlockedSignals blocked;
      context_ = transport::tcp::CreateDevice(group.address)->createContext(group.rank, group.size);
    }
    // Gloo waits five times this long for a connection.
    context_->setTimeout(
        std::chrono::milliseconds(1 + static_cast<std::int64_t>(group.timeout_seconds * 200)));
    std::vector<std::string> ends;
    const auto key = [](int rank) { return fmt::format("gloo/{}", rank); };
    for (int rank = 0; rank < group.size; ++rank) {
      if (group.hosts[rank] == group.hosts[group.rank]) continue;
      const std::vector<char> own = context_->createPair(rank)->address().bytes();
      store.put(key(rank).c_str(), ends.emplace_back(own.data(), own.size()));
      peers_.try_emplace(rank);
    }
    for (auto& [rank, peer] : peers_) {
      connect(rank, ends.emplace_back(store.get(rank, key(group.rank).c_str())), group);
      for (int count = 0; count < kPosted; ++count)
        peer.incoming.emplace_back(*context_, setup.longest_frame);
    }
    for (const int number : descriptors_with(ends)) descriptors_.emplace_back().borrow(number);
    // Nobody may hang up on a peer that is still connecting.
    store.put("gloo/connected", "");
    for (const auto& [rank, peer] : peers_) static_cast<void>(store.get(rank, "gloo/connected"));
  }

  ~GlooWire() override {
    for (const auto& [rank, peer] : peers_) context_->getPair(rank)->close();
  }

  void stop() noexcept override {
    is_ending_ = true;
    for (auto& [rank, peer] : peers_) {
      for (const Frame& frame : peer.incoming) frame.buffer->abortWaitRecv();
      if (peer.thread.joinable()) peer.thread.join();
    }
  }

  void start() override {
    const BlockedSignals blocked;
    for (auto& [rank, peer] : peers_)
      peer.thread = std::thread(&GlooWire::serve, this, rank, std::ref(peer));
  }

  void send(int rank, Bytes head, Bytes body) noexcept override {
    Peer& peer = peers_.find(rank)->second;
    const BlockedSignals blocked;
    const std::scoped_lock lock(peer.mutex);
    if (peer.is_lost) return;
    for (; peer.freed < peer.arrived; ++peer.freed) peer.outgoing.pop_front();
    try {
      const Prefix prefix{head.size() + body.size(), peer.received};
      const Frame& frame = peer.outgoing.emplace_back(*context_, prefix.size);
      std::memcpy(frame.bytes.get(), &prefix, sizeof(prefix));
      std::ranges::copy(body, std::ranges::copy(head, frame.bytes.get() + sizeof(prefix)).out);
      ++peer.sent;
      frame.buffer->send(rank, 0);
    } catch (const std::exception&) {
      peer.is_lost = true;  // Its thread reports that, after the frames that have come.
    }
  }

 private:
  static constexpr int kPosted = 8;

  struct Peer {
    std::vector<Frame> incoming;
    std::atomic<std::uint64_t> received = 0;
    std::atomic<std::uint64_t> sent = 0;
    std::atomic<std::uint64_t> arrived = 0;  // Of those sent.
    std::thread thread;

    std::mutex mutex;  // Guards the rest.
    std::deque<Frame> outgoing;
    std::uint64_t freed = 0;
    bool is_lost = false;
  };

  void connect(int rank, const std::string& address, const lks_group& group) {
    try {
      context_->getPair(rank)->connect({address.begin(), address.end()});
    } catch (const std::exception& error) {
      throw plugin::Error(
          LKS_PEER_FAILED,
          fmt::format("Gloo cannot connect rank {}, at {}, with rank {}. If that is the wrong "
                      "network, set LOCKSTEP_INTERFACE. {}",
                      group.rank, group.address, rank, error.what()),
          rank);
    }
  }

  void serve(int rank, Peer& peer) {
    // Frames that have come still count once the connection has failed.
    std::uint64_t posted = 0;
    const auto post = [&] {
      try {
        for (; posted < peer.received + kPosted; ++posted)
          peer.incoming[posted % kPosted].buffer->recv(rank, 0);
        return true;
      } catch (const std::exception&) {
        return posted > peer.received;
      }
    };
    constexpr std::chrono::years kForever{100};
    try {
      while (!is_ending_ && post()) {
        const Frame& frame = peer.incoming[peer.received % kPosted];
        if (!frame.buffer->waitRecv(std::chrono::milliseconds(kForever))) break;
        Prefix prefix{};
        std::memcpy(&prefix, frame.bytes.get(), sizeof(prefix));
        if (prefix.size > longest_frame_ || prefix.received > peer.sent) break;
        peer.arrived = prefix.received;
        ++peer.received;
        receive_(rank, {frame.bytes.get() + sizeof(prefix), prefix.size});
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): any end means the same.
    }
    if (!is_ending_) lose_(rank);
  }

  const std::size_t longest_frame_;
  const std::function<void(int, Bytes)> receive_;
  const std::function<void(int)> lose_;
  std::shared_ptr<transport::Context> context_;
  std::deque<os::OwnDescriptor> descriptors_;
  std::map<int, Peer> peers_;
  std::atomic<bool> is_ending_ = false;
};

}  // namespace
}  // namespace lockstep::cpu

lockstep::cpu::Wire* lks_open_wire(const lockstep::cpu::Wire::Setup& setup, lks_error* error) {
  lockstep::cpu::Wire* wire = nullptr;
  lockstep::plugin::guard(error, [&] { wire = new lockstep::cpu::GlooWire(setup); });
  return wire;
}
