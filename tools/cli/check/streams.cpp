// The order of work: events, within a stream, between streams, and among threads.
//
// Each check gives the stream a backlog, and repeats itself in case this thread was held up.
#include <algorithm>
#include <barrier>
#include <cstring>
#include <thread>

#include "check/backlog.hpp"
#include "check/checks.hpp"

namespace lockstep::check {
namespace {

constexpr int kRounds = 8;
constexpr std::size_t kSmall = 4096;

Owned<std::byte> staged(const Fixture& fixture, const Bytes& bytes) {
  auto staging = fixture.allocate_staging(bytes.size());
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
  const Fixture fixture(plugin);
  const auto event = fixture.create_event();
  fixture.record(fixture.stream(), event.get());  // On an idle stream.
  fixture.await(event.get());
  fixture.await(event.get());

  const Bytes wanted = pattern(kSmall, 1);
  const auto from = staged(fixture, wanted);
  const auto memory = fixture.allocate(kSmall);
  const auto to = fixture.allocate_staging(kSmall);
  const Backlog backlog(fixture);
  fixture.upload(fixture.stream(), {memory.get(), 0}, from.get(), kSmall);
  bool was_pending = false;
  for (int round = 0; round < kRounds; ++round) {
    std::memset(to.get(), 0, kSmall);
    backlog.add_to(fixture.stream());
    fixture.download(fixture.stream(), to.get(), {memory.get(), 0}, kSmall);
    if (!fixture.has(LKS_DEVICE_ASYNCHRONOUS))
      expect_no_latecomers(to.get(), wanted,
                           "the device lacks LKS_DEVICE_ASYNCHRONOUS and the call had returned");
    fixture.record(fixture.stream(), event.get());
    std::int32_t complete = 0;
    call("event_query", fixture.backend.event_query, event.get(), &complete);
    was_pending = was_pending || complete == 0;
    fixture.await(event.get());
    expect_no_latecomers(to.get(), wanted, "an event fired early: it was complete");
  }
  // No failure, since a fast device may keep up with the calls.
  return was_pending || !fixture.has(LKS_DEVICE_ASYNCHRONOUS)
             ? ""
             : "no event was ever pending: make sure that no call blocks";
}

std::string check_stream_order(const BarePlugin& plugin) {
  const Fixture fixture(plugin);
  const Backlog backlog(fixture);
  constexpr std::size_t kValues = 6;
  const auto first = fixture.holding(fixture.stream(), Bytes(kSmall));
  const auto second = fixture.holding(fixture.stream(), Bytes(kSmall));
  const auto to = fixture.allocate_staging(kValues * kSmall);
  for (int round = 0; round < kRounds; ++round) {
    const Bytes values = pattern(kValues * kSmall, round);
    const auto from = staged(fixture, values);
    backlog.add_to(fixture.stream());
    for (std::size_t at = 0; at < values.size(); at += kSmall) {
      fixture.upload(fixture.stream(), {first.get(), 0}, from.get() + at, kSmall);
      fixture.copy(fixture.stream(), {second.get(), 0}, {first.get(), 0}, kSmall);
      fixture.download(fixture.stream(), to.get() + at, {second.get(), 0}, kSmall);
    }
    fixture.finish(fixture.stream());
    expect_bytes("uploads, copies and downloads on one stream overtook each other",
                 {to.get(), values.size()}, values);
  }
  return {};
}

void expect_wait(const Fixture& fixture, const Backlog& backlog, lks_stream* earlier,
                 lks_stream* later, int round) {
  const auto event = fixture.create_event();
  const Bytes values = pattern(kSmall, round);
  const auto source = fixture.holding(earlier, values);
  const auto memory = fixture.holding(earlier, Bytes(kSmall));
  const auto to = fixture.allocate_staging(kSmall);
  backlog.add_to(earlier);
  fixture.copy(earlier, {memory.get(), 0}, {source.get(), 0}, kSmall);
  fixture.record(earlier, event.get());
  call("stream_wait", fixture.backend.stream_wait, later, event.get());
  fixture.download(later, to.get(), {memory.get(), 0}, kSmall);
  fixture.finish(later);
  expect_bytes(
      fmt::format("a stream of role {} ran ahead of the event that it was to wait for", round % 4),
      {to.get(), kSmall}, values);
  fixture.await(event.get());
}

// If the wait were for the second recording, each stream would wait for the other.
void record_again(const Fixture& fixture, const Backlog& backlog, lks_stream* first,
                  lks_stream* second) {
  const auto reused = fixture.create_event();
  const auto other = fixture.create_event();
  fixture.record(first, reused.get());
  fixture.await(reused.get());
  backlog.add_to(second);
  call("stream_wait", fixture.backend.stream_wait, second, reused.get());
  fixture.record(second, other.get());
  call("stream_wait", fixture.backend.stream_wait, first, other.get());
  fixture.record(first, reused.get());
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  for (std::int32_t complete = 0; complete == 0; std::this_thread::yield()) {
    if (std::chrono::steady_clock::now() > deadline)
      fail("a stream waits for a recording of the event that came after stream_wait");
    call("event_query", fixture.backend.event_query, reused.get(), &complete);
  }
  fixture.await(other.get());
}

std::string check_stream_wait(const BarePlugin& plugin) {
  const Fixture fixture(plugin);
  const Backlog backlog(fixture);
  const std::array streams{fixture.create_stream(0), fixture.create_stream(1),
                           fixture.create_stream(2), fixture.create_stream(3)};
  for (int round = 0; round < 24; ++round) {  // Each role waits for each other, twice.
    expect_wait(fixture, backlog, streams.at((round + 1 + round / 4 % 3) % 4).get(),
                streams.at(round % 4).get(), round);
  }
  for (int round = 0; round < 4; ++round)
    record_again(fixture, backlog, streams.at(round).get(), streams.at((round + 1) % 4).get());
  return {};
}

void round_trip(const Fixture& fixture, lks_stream* stream, std::uint64_t seed) {
  const Bytes values = pattern(20'000 + seed % 7 * 1000, seed);
  const auto first = fixture.holding(stream, values);
  const auto second = fixture.allocate(values.size());
  fixture.copy(stream, {second.get(), 0}, {first.get(), 0}, values.size());
  expect_bytes("while other threads were copying too",
               fixture.read(stream, {second.get(), 0}, values.size()), values);
}

std::string check_threads(const BarePlugin& plugin) {
  const Fixture fixture(plugin);
  constexpr int kThreads = 4;
  std::vector<Owned<lks_stream>> streams(kThreads);
  std::barrier turn(kThreads);
  std::vector<std::jthread> threads(kThreads);
  for (int self = 0; self < kThreads; ++self) {
    threads[self] = std::jthread([&, self] {
      streams[self] = fixture.create_stream(self);
      // The streams of an asynchronous device change hands. A synchronous one is shared.
      for (int round = 0; round < kRounds; ++round) {
        turn.arrive_and_wait();
        lks_stream* stream = fixture.has(LKS_DEVICE_ASYNCHRONOUS)
                                 ? streams[(self + round) % kThreads].get()
                                 : fixture.stream();
        for (int trip = 0; trip < 10; ++trip)
          round_trip(fixture, stream, (round * kThreads + self) * 10 + trip);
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
