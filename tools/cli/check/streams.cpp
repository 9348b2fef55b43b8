// The order of work: events, within a stream, between streams, and among threads.
//
// Work that comes too early shows only while earlier work is still running. So each check first
// gives the stream a backlog, and repeats itself in case this thread was held up meanwhile.
#include <algorithm>
#include <barrier>
#include <cstring>
#include <thread>

#include "check/checks.hpp"

namespace lockstep::check {
namespace {

constexpr int kRounds = 8;
constexpr std::size_t kSmall = 4096;

class Backlog {
 public:
  explicit Backlog(const Rig& rig)
      : rig_(rig),
        size_(std::min<std::size_t>(4 << 20, rig.info.largest_allocation / 8)),
        first_(rig.allocate(size_)),
        second_(rig.allocate(size_)) {}

  void add_to(lks_stream* stream) const {
    for (int i = 0; i < 16; ++i) rig_.copy(stream, {second_.get(), 0}, {first_.get(), 0}, size_);
  }

 private:
  const Rig& rig_;
  const std::size_t size_;
  const Owned<lks_memory> first_;
  const Owned<lks_memory> second_;
};

Owned<std::byte> staged(const Rig& rig, const Bytes& bytes) {
  auto staging = rig.allocate_staging(bytes.size());
  std::ranges::copy(bytes, staging.get());
  return staging;
}

// Bytes that never arrive are left for the check of copies. Those that arrive late are not.
void expect_no_latecomers(const std::byte* staging, const Bytes& wanted, std::string_view claim) {
  const auto snapshot = [&] { return Bytes(staging, staging + wanted.size()); };
  const Bytes at_first = snapshot();
  for (int waited = 0; at_first != wanted && waited < 200; ++waited) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (snapshot() != at_first) fail("{}, but a download was still to come", claim);
  }
}

std::string check_events(const BarePlugin& plugin) {
  const Rig rig(plugin);
  const auto event = rig.create_event();
  rig.record(rig.stream(), event.get());  // On an idle stream.
  rig.await(event.get());
  rig.await(event.get());

  const Bytes wanted = pattern(kSmall, 1);
  const auto from = staged(rig, wanted);
  const auto memory = rig.allocate(kSmall);
  const auto to = rig.allocate_staging(kSmall);
  const Backlog backlog(rig);
  rig.upload(rig.stream(), {memory.get(), 0}, from.get(), kSmall);
  for (int round = 0; round < kRounds; ++round) {
    std::memset(to.get(), 0, kSmall);
    backlog.add_to(rig.stream());
    rig.download(rig.stream(), to.get(), {memory.get(), 0}, kSmall);
    if (!rig.has(LKS_DEVICE_ASYNCHRONOUS))
      expect_no_latecomers(to.get(), wanted,
                           "the device lacks LKS_DEVICE_ASYNCHRONOUS and the call had returned");
    rig.record(rig.stream(), event.get());
    rig.await(event.get());
    expect_no_latecomers(to.get(), wanted, "an event fired early: it was complete");
  }
  return {};
}

std::string check_stream_order(const BarePlugin& plugin) {
  const Rig rig(plugin);
  const Backlog backlog(rig);
  constexpr std::size_t kValues = 6;
  const auto first = rig.holding(rig.stream(), Bytes(kSmall));
  const auto second = rig.holding(rig.stream(), Bytes(kSmall));
  const auto to = rig.allocate_staging(kValues * kSmall);
  for (int round = 0; round < kRounds; ++round) {
    const Bytes values = pattern(kValues * kSmall, round);
    const auto from = staged(rig, values);
    backlog.add_to(rig.stream());
    for (std::size_t at = 0; at < values.size(); at += kSmall) {
      rig.upload(rig.stream(), {first.get(), 0}, from.get() + at, kSmall);
      rig.copy(rig.stream(), {second.get(), 0}, {first.get(), 0}, kSmall);
      rig.download(rig.stream(), to.get() + at, {second.get(), 0}, kSmall);
    }
    rig.finish(rig.stream());
    expect_bytes("uploads, copies and downloads on one stream overtook each other",
                 {to.get(), values.size()}, values);
  }
  return {};
}

std::string check_stream_wait(const BarePlugin& plugin) {
  const Rig rig(plugin);
  const Backlog backlog(rig);
  const auto later = rig.create_stream(LKS_STREAM_DOWNLOAD);
  const auto event = rig.create_event();
  const auto memory = rig.holding(rig.stream(), Bytes(kSmall));
  const auto to = rig.allocate_staging(kSmall);
  for (int round = 0; round < kRounds; ++round) {
    const Bytes values = pattern(kSmall, round);
    const auto source = rig.holding(rig.stream(), values);
    backlog.add_to(rig.stream());
    rig.copy(rig.stream(), {memory.get(), 0}, {source.get(), 0}, kSmall);
    rig.record(rig.stream(), event.get());
    if (round == 0) rig.await(event.get());  // Waiting for a complete event must work too.
    call("stream_wait", rig.backend.stream_wait, later.get(), event.get());
    rig.download(later.get(), to.get(), {memory.get(), 0}, kSmall);
    rig.finish(later.get());
    expect_bytes("a stream ran ahead of the event that it was to wait for", {to.get(), kSmall},
                 values);
    rig.await(event.get());
  }
  return {};
}

void round_trip(const Rig& rig, lks_stream* stream, std::uint64_t seed) {
  const Bytes values = pattern(20'000 + seed % 7 * 1000, seed);
  const auto first = rig.holding(stream, values);
  const auto second = rig.allocate(values.size());
  rig.copy(stream, {second.get(), 0}, {first.get(), 0}, values.size());
  expect_bytes("while other threads were copying too",
               rig.read(stream, {second.get(), 0}, values.size()), values);
}

std::string check_threads(const BarePlugin& plugin) {
  const Rig rig(plugin);
  constexpr int kThreads = 4;
  std::vector<Owned<lks_stream>> streams(kThreads);
  std::barrier turn(kThreads);
  std::vector<std::jthread> threads(kThreads);
  for (int self = 0; self < kThreads; ++self) {
    threads[self] = std::jthread([&, self] {
      streams[self] = rig.create_stream(self);
      // The streams of an asynchronous device change hands. A synchronous one is shared.
      for (int round = 0; round < kRounds; ++round) {
        turn.arrive_and_wait();
        lks_stream* stream = rig.has(LKS_DEVICE_ASYNCHRONOUS)
                                 ? streams[(self + round) % kThreads].get()
                                 : rig.stream();
        for (int trip = 0; trip < 10; ++trip)
          round_trip(rig, stream, (round * kThreads + self) * 10 + trip);
      }
    });
  }
  return {};
}

}  // namespace

Checks stream_checks() {
  return {{"events", "An event completes, but not before the work that it follows", "memory",
           check_events},
          {"stream_order", "A stream runs its work in order", "copies", check_stream_order},
          {"stream_wait", "A stream that waits for an event holds its later work back",
           "stream_order", check_stream_wait},
          {"threads", "Any thread may call, and several at once", "stream_order", check_threads}};
}

}  // namespace lockstep::check
