// Streams, each a thread that gets to its work after seeded random delays, and events.
#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <memory>
#include <random>
#include <thread>

#include "simulator.hpp"

namespace sim {

// All that follows is guarded by the one lock of the queues.
struct Stream {
  int device;
  Clock clock{};
  std::deque<std::function<void()>> work{};  // The first may be running.
  std::condition_variable filled{};
  bool reserved = false;
  bool destroyed = false;
};

struct Event {
  struct Recording {
    Clock clock;
    bool complete = false;
  };

  int device;
  std::shared_ptr<Recording> latest{};
};

namespace {

struct Queues {
  std::mutex mutex;
  std::condition_variable progress;
  std::deque<Stream> streams;  // Never removed, so that an address names one for good.
  Clock host;                  // What the host has seen to be complete.
};

Queues& queues() {
  static auto* const kQueues = new Queues;
  return *kQueues;
}

void merge(Clock& clock, const Clock& other) {
  for (const auto& [stream, tick] : other) clock[stream] = std::max(clock[stream], tick);
}

void serve(Stream& stream, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::unique_lock lock(queues().mutex);
  while (true) {
    stream.filled.wait(lock, [&] { return !stream.work.empty() || stream.destroyed; });
    if (stream.work.empty()) return;
    const auto work = std::move(stream.work.front());
    lock.unlock();
    while (get("held") != 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
    if (random() % 16 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 200));
    work();
    lock.lock();
    stream.work.pop_front();
    queues().progress.notify_all();
  }
}

// Needs the lock.
void push(Stream& stream, std::function<void()> work) {
  if (stream.destroyed) breach("a stream was used after it was destroyed");
  if (stream.reserved) breach("a stream was used while NCCL's call on it was still in progress");
  merge(stream.clock, queues().host);
  ++stream.clock[&stream];
  stream.work.push_back(std::move(work));
  stream.filled.notify_one();
}

void drain(Stream& stream, std::unique_lock<std::mutex>& lock) {
  const Clock clock = stream.clock;
  queues().progress.wait(lock, [&] {
    return clock.empty() || stream.clock.at(&stream) - stream.work.size() >= clock.at(&stream);
  });
  merge(queues().host, clock);
}

const std::shared_ptr<Event::Recording>& recording_of(const Event* event) {
  if (!event->latest) breach("an event that was never recorded was taken for one that is complete");
  return event->latest;
}

// Replaces the device addresses in a kernel's parameter, and lists the memory that they reach. In a
// struct, any word may be an address, and counts as one that is only read.
void translate(const Parameter& parameter, std::vector<Access>& accesses) {
  for (std::size_t at = 0; at + sizeof(void*) <= parameter.bytes.size(); at += sizeof(void*)) {
    std::byte* word = parameter.bytes.data() + at;
    const void* address = nullptr;
    std::memcpy(static_cast<void*>(&address), word, sizeof(address));
    // A small number with stale padding above it can look like an address.
    const bool is_small =
        static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(address)) < 4096;
    if (address == nullptr ||
        (parameter.kind == Parameter::value && (is_small || !is_device_memory(address))))
      continue;
    accesses.push_back({address, 0, parameter.kind == Parameter::writes});
    address = on_device(address);
    std::memcpy(word, static_cast<void*>(&address), sizeof(address));
  }
}

}  // namespace

int device_of(const Stream* stream) {
  if (stream == nullptr) breach("the default stream was used, which waits for the user's work");
  return stream->device;
}

void enqueue(Stream* stream, const std::vector<Access>& accesses, std::function<void()> work) {
  const std::scoped_lock lock(queues().mutex);
  push(*stream, [work = std::move(work)] {
    if (sticky_error() == kSuccess) work();
  });
  for (const Access& access : accesses) note_access(access, stream, stream->device, stream->clock);
}

void reserve(Stream* stream, bool reserved) {
  const std::scoped_lock lock(queues().mutex);
  stream->reserved = reserved;
}

void synchronize_device() {
  count("synchronizations");
  std::unique_lock lock(queues().mutex);
  // NOLINTNEXTLINE(modernize-loop-convert): streams may be added while this waits.
  for (std::size_t i = 0; i < queues().streams.size(); ++i) drain(queues().streams[i], lock);
}

Status synchronize(Stream* stream) {
  return call([&] {
    count("synchronizations");
    std::unique_lock lock(queues().mutex);
    drain(*stream, lock);
    return sticky_error().load();
  });
}

Status query_stream(Stream* stream) {
  return call([&] {
    const std::scoped_lock lock(queues().mutex);
    return stream->work.empty() ? kSuccess : kNotReady;
  });
}

Status get_priorities(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return call([] { return kSuccess; });
}

Status create_stream(Stream** stream, unsigned /*flags*/, int /*priority*/) {
  return call([&] {
    const std::scoped_lock lock(queues().mutex);
    *stream = &queues().streams.emplace_back();
    (*stream)->device = current_device();
    const std::uint64_t seed = get("seed") * 1000 + queues().streams.size();
    std::thread(serve, std::ref(**stream), seed).detach();
    return kSuccess;
  });
}

Status destroy_stream(Stream* stream) {
  return call([&] {
    const std::scoped_lock lock(queues().mutex);
    stream->destroyed = true;
    stream->filled.notify_one();
    return kSuccess;
  });
}

Status create_event(Event** event, unsigned /*flags*/) {
  return call([&] {
    *event = new Event{current_device()};
    return kSuccess;
  });
}

Status destroy_event(Event* event) {
  delete event;
  return call([] { return kSuccess; });
}

Status record(Event* event, Stream* stream) {
  return call([&] {
    check_current(device_of(stream), "an event's stream");
    check_current(event->device, "an event");
    const std::scoped_lock lock(queues().mutex);
    if (event->latest && !event->latest->complete && get("early_events") == 0)
      breach("an event was recorded again while it was pending");
    event->latest = std::make_shared<Event::Recording>();
    push(*stream, [recording = event->latest] {
      const std::scoped_lock inner(queues().mutex);
      recording->complete = true;
    });
    event->latest->clock = stream->clock;
    return kSuccess;
  });
}

Status query(Event* event) {
  return call([&] {
    check_current(event->device, "an event");
    const std::scoped_lock lock(queues().mutex);
    const auto& recording = recording_of(event);
    if (get("early_events") != 0) return kSuccess;
    if (!recording->complete) return kNotReady;
    merge(queues().host, recording->clock);
    return sticky_error().load();
  });
}

Status wait(Stream* stream, Event* event, unsigned /*flags*/) {
  return call([&] {
    check_current(device_of(stream), "a waiting stream");
    const std::scoped_lock lock(queues().mutex);
    if (get("drop_waits") != 0) return kSuccess;
    push(*stream, [recording = recording_of(event)] {
      std::unique_lock inner(queues().mutex);
      queues().progress.wait(inner, [&] { return recording->complete; });
    });
    merge(stream->clock, event->latest->clock);
    return kSuccess;
  });
}

Status enqueue_kernel(const Launch& work, Stream* stream) {
  check_current(device_of(stream), "a kernel's stream");
  if (work.blocks == 0 || work.threads == 0 || work.threads > 1024) return kInvalidConfiguration;
  if (const Status status = is_loaded(work.kernel) ? kSuccess : load(nullptr, work.kernel);
      status != kSuccess)
    return status;
  std::vector<Access> accesses;
  for (const Parameter& parameter : work.parameters) translate(parameter, accesses);
  count("launches");
  enqueue(stream, accesses, [work, seed = get("seed") + get("launches")] {
    sticky_error() = static_cast<Status>(get("sticky_error"));
    if (sticky_error() == kSuccess) run_grid(work, seed);
  });
  return kSuccess;
}

Status launch(const Launch& work, Stream* stream) {
  return call([&] { return enqueue_kernel(work, stream); });
}

}  // namespace sim
