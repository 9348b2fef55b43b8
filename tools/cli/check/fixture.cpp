#include "check/fixture.hpp"

#include <algorithm>
#include <cstring>
#include <thread>

namespace lockstep::check {
namespace {

void scatter(std::uint64_t count, void (*body)(void*, std::uint64_t), void* argument) {
  std::atomic<std::uint64_t> taken{0};
  const auto work = [&] {
    for (std::uint64_t next = taken++; next < count; next = taken++)
      body(argument, count - 1 - next);
  };
  const std::jthread second(work);
  const std::jthread third(work);
  work();
}

template <class Handle, class Release>
Owned<Handle> owned(const char* maker, Handle* handle, const char* releaser, Release release) {
  if (handle == nullptr) fail("{} succeeded, but gave null", maker);
  return {handle, [=](Handle* used) {
            entering(releaser);
            release(used);
          }};
}

}  // namespace

Refusal judge(const char* name, lks_status status, const plugin::ErrorSlot& error) {
  if (status == LKS_OK) return std::nullopt;
  if (error.text().empty()) fail("{} returned the status {} with no message", name, status);
  if (error.text().size() == sizeof(error.message))
    fail("{} gave a message with no final NUL", name);
  if (error.code != status)
    fail("{} returned the status {}, but set the code {}: {}", name, status, error.code,
         error.text());
  return error;
}

Bytes pattern(std::size_t size, std::uint64_t seed) {
  Bytes bytes(size);
  std::uint64_t state = (seed + 1) * 0x9E3779B97F4A7C15U;
  for (std::byte& byte : bytes) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    byte = static_cast<std::byte>(state >> 56U);
  }
  return bytes;
}

void expect_bytes(std::string_view what, std::span<const std::byte> got,
                  std::span<const std::byte> wanted) {
  const auto [ours, theirs] = std::ranges::mismatch(got, wanted);
  if (ours == got.end()) return;
  fail("{}: byte {} of {} is {:#04x}, not {:#04x}", what, ours - got.begin(), got.size(),
       std::to_integer<int>(*ours), std::to_integer<int>(*theirs));
}

int count_devices(const BarePlugin& plugin) {
  std::int32_t count = 0;
  call("device_count", plugin.tables.backend.device_count, &plugin.host, &count);
  if (count <= 0) fail("it has no device");
  return count;
}

lks_device_info describe_device(const BarePlugin& plugin, int index) {
  lks_device_info info{};
  info.struct_size = sizeof(info);
  call("device_describe", plugin.tables.backend.device_describe, &plugin.host, index, &info);
  return info;
}

Fixture::Fixture(const BarePlugin& plugin, int index)
    : tables(plugin.tables),
      backend(plugin.tables.backend),
      plugin_(plugin),
      host_{.struct_size = sizeof(lks_host),
            .context = this,
            .log = plugin.host.log,
            .option =
                [](void* self, const char* name) {
                  const lks_host& bare = static_cast<Fixture*>(self)->plugin_.host;
                  return bare.option(bare.context, name);
                },
            .parallel_for =
                [](void* self, uint64_t count, void (*body)(void*, uint64_t), void* argument) {
                  if (static_cast<Fixture*>(self)->scatters_loops)
                    return scatter(count, body, argument);
                  for (uint64_t next = 0; next < count; ++next) body(argument, next);
                }} {
  if (const int count = count_devices(plugin); index >= count)
    fail("the setting device is {}, but the devices go from 0 to {}", index, count - 1);
  info = describe_device(plugin, index);
  lks_device* handle = nullptr;
  call("device_open", backend.device_open, &host_, index, &handle);
  device_ = owned("device_open", handle, "device_close", backend.device_close);
  stream_ = create_stream(LKS_STREAM_COMPUTE);
}

std::uint32_t Fixture::arithmetic() const {
  entering("version");
  return tables.arithmetic ? tables.arithmetic->version(device()) : 0;
}

Owned<lks_memory> Fixture::allocate(std::size_t bytes) const {
  lks_memory* memory = nullptr;
  call("memory_allocate", backend.memory_allocate, device(), bytes, &memory);
  return owned("memory_allocate", memory, "memory_free",
               std::bind_front(backend.memory_free, device()));
}

Owned<std::byte> Fixture::allocate_staging(std::size_t bytes) const {
  void* address = nullptr;
  call("staging_allocate", backend.staging_allocate, device(), bytes, &address);
  return owned("staging_allocate", static_cast<std::byte*>(address), "staging_free",
               std::bind_front(backend.staging_free, device()));
}

Owned<lks_stream> Fixture::create_stream(int role) const {
  lks_stream* made = nullptr;
  call("stream_create", backend.stream_create, device(), role, &made);
  return owned("stream_create", made, "stream_destroy", backend.stream_destroy);
}

Owned<lks_event> Fixture::create_event() const {
  lks_event* event = nullptr;
  call("event_create", backend.event_create, device(), &event);
  return owned("event_create", event, "event_destroy", backend.event_destroy);
}

void Fixture::upload(lks_stream* on, lks_buffer to, const std::byte* from,
                     std::size_t bytes) const {
  call("upload", backend.upload, on, to, from, bytes);
}

void Fixture::download(lks_stream* on, std::byte* to, lks_buffer from, std::size_t bytes) const {
  call("download", backend.download, on, to, from, bytes);
}

void Fixture::copy(lks_stream* on, lks_buffer to, lks_buffer from, std::size_t bytes) const {
  call("copy", backend.copy, on, to, from, bytes);
}

void Fixture::record(lks_stream* on, lks_event* event) const {
  call("stream_record", backend.stream_record, on, event);
}

Refusal Fixture::outcome_of(lks_event* event) const {
  for (std::int32_t complete = 0;; std::this_thread::yield()) {
    if (Refusal refusal = attempt("event_query", backend.event_query, event, &complete))
      return refusal;
    if (complete == 1) return std::nullopt;
    if (complete != 0) fail("event_query gave {}, which is neither 0 nor 1", complete);
  }
}

Refusal Fixture::outcome_of(lks_stream* on) const {
  // As in a job, work on a synchronous device must be done with no event.
  if (!has(LKS_DEVICE_ASYNCHRONOUS)) return std::nullopt;
  const auto event = create_event();
  record(on, event.get());
  return outcome_of(event.get());
}

void Fixture::await(lks_event* event) const {
  if (const Refusal refusal = outcome_of(event)) fail("event_query failed: {}", refusal->text());
}

void Fixture::finish(lks_stream* on) const {
  if (const Refusal refusal = outcome_of(on)) fail("event_query failed: {}", refusal->text());
}

void Fixture::write(lks_stream* on, lks_buffer to, std::span<const std::byte> bytes) const {
  const auto staging = allocate_staging(bytes.size());
  std::ranges::copy(bytes, staging.get());
  upload(on, to, staging.get(), bytes.size());
  finish(on);
}

Bytes Fixture::read(lks_stream* on, lks_buffer from, std::size_t bytes) const {
  const auto staging = allocate_staging(bytes);
  std::memset(staging.get(), 0xEE,
              bytes);  // It may be the very memory that they were written from.
  download(on, staging.get(), from, bytes);
  finish(on);
  return {staging.get(), staging.get() + bytes};
}

Owned<lks_memory> Fixture::holding(lks_stream* on, std::span<const std::byte> bytes) const {
  auto memory = allocate(bytes.size());
  write(on, {memory.get(), 0}, bytes);
  return memory;
}

}  // namespace lockstep::check
