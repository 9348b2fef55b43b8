// An open device of the plugin under test, driven through the ABI alone. A call that should succeed
// and does not ends the check.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <lockstep/plugin/error.hpp>

#include "bare_plugin.hpp"
#include "check/verdict.hpp"

namespace lockstep::check {

using Bytes = std::vector<std::byte>;
using detail::BarePlugin;

template <class Handle>
using Owned = std::unique_ptr<Handle, std::function<void(Handle*)>>;

// The error of a call that has failed, which must be filled in as the ABI says.
using Refusal = std::optional<plugin::ErrorSlot>;
[[nodiscard]] Refusal judge(const char* name, lks_status status, const plugin::ErrorSlot& error);

// Both call an entry whose last parameter is the error.
template <class Entry, class... Arguments>
[[nodiscard]] Refusal attempt(const char* name, Entry entry, Arguments... arguments) {
  plugin::ErrorSlot error;
  entering(name);
  const lks_status status = entry(arguments..., &error);
  return judge(name, status, error);
}

template <class Entry, class... Arguments>
void call(const char* name, Entry entry, Arguments... arguments) {
  if (const Refusal refusal = attempt(name, entry, arguments...))
    fail("{} failed: {}", name, refusal->text());
}

// Bytes that differ from place to place, and from seed to seed.
[[nodiscard]] Bytes pattern(std::size_t size, std::uint64_t seed);

// Fails with "WHAT: byte 7 of 9 is ..." unless both are equal.
void expect_bytes(std::string_view what, std::span<const std::byte> got,
                  std::span<const std::byte> wanted);

// Any thread may use a fixture, but each of its streams only as the ABI allows.
class Fixture {
 public:
  explicit Fixture(const BarePlugin& plugin) : Fixture(plugin, plugin.device) {}
  Fixture(const BarePlugin& plugin, int index);
  Fixture(const Fixture&) = delete;
  Fixture& operator=(const Fixture&) = delete;
  ~Fixture() = default;

  [[nodiscard]] lks_device* device() const { return device_.get(); }
  [[nodiscard]] lks_stream* stream() const { return stream_.get(); }  // For computing.
  [[nodiscard]] std::uint32_t arithmetic() const;  // The version that it declares, or 0.
  [[nodiscard]] bool has(std::uint32_t flag) const { return (info.flags & flag) != 0; }

  [[nodiscard]] Owned<lks_memory> allocate(std::size_t bytes) const;
  [[nodiscard]] Owned<std::byte> allocate_staging(std::size_t bytes) const;
  [[nodiscard]] Owned<lks_stream> create_stream(int role) const;
  [[nodiscard]] Owned<lks_event> create_event() const;

  // These only enqueue.
  void upload(lks_stream* on, lks_buffer to, const std::byte* from, std::size_t bytes) const;
  void download(lks_stream* on, std::byte* to, lks_buffer from, std::size_t bytes) const;
  void copy(lks_stream* on, lks_buffer to, lks_buffer from, std::size_t bytes) const;
  void record(lks_stream* on, lks_event* event) const;

  // These wait for the device. Those with no result end the check if it reports a failure.
  [[nodiscard]] Refusal outcome_of(lks_event* event) const;
  [[nodiscard]] Refusal outcome_of(lks_stream* on) const;
  void await(lks_event* event) const;
  void finish(lks_stream* on) const;
  void write(lks_stream* on, lks_buffer to, std::span<const std::byte> bytes) const;
  [[nodiscard]] Bytes read(lks_stream* on, lks_buffer from, std::size_t bytes) const;
  [[nodiscard]] Owned<lks_memory> holding(lks_stream* on, std::span<const std::byte> bytes) const;

  const detail::Tables& tables;
  const lks_backend& backend;
  lks_device_info info{};

  // How the host runs the plugin's loops: in order on the caller, or backwards on three threads.
  std::atomic<bool> scatters_loops{false};

 private:
  const BarePlugin& plugin_;
  const lks_host host_;
  Owned<lks_device> device_;
  Owned<lks_stream> stream_;
};

[[nodiscard]] int count_devices(const BarePlugin& plugin);
[[nodiscard]] lks_device_info describe_device(const BarePlugin& plugin, int index);

}  // namespace lockstep::check
