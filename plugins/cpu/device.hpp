// The host's processors as a synchronous device. A memory handle is the address itself.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include <lockstep/plugin/backend.hpp>

#include "isa.hpp"
#include "memory_limit.hpp"
#include "workspace.hpp"

namespace lockstep::cpu {

class Pointer {
 public:
  explicit Pointer(lks_buffer buffer)
      : address_(reinterpret_cast<std::byte*>(buffer.memory) + buffer.offset) {}

  template <class T = std::byte>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(address_);
  }

 private:
  std::byte* address_;
};

// The elements of light work that pay for a hand-over to another thread.
inline constexpr std::int64_t kGrain = std::int64_t{1} << 16;

// Calls body(begin, end) for the pieces of [0, count), on the kernel's pool.
template <class Body>
void spread(const plugin::Host& host, std::int64_t count, std::int64_t piece, const Body& body) {
  if (count == 0) return;
  host.parallel_for((count + piece - 1) / piece, [&](std::uint64_t index) {
    const std::int64_t begin = static_cast<std::int64_t>(index) * piece;
    body(begin, std::min(begin + piece, count));
  });
}

// How many rows of this length make one piece.
constexpr std::int64_t rows_per_piece(std::int64_t columns) {
  return std::max<std::int64_t>(1, kGrain / std::max<std::int64_t>(1, columns));
}

class Stream final : public plugin::Stream {
 public:
  Stream(const plugin::Host& host, Isa isa) : host_(host), isa_(isa) {}

  [[nodiscard]] const plugin::Host& host() const { return host_; }
  [[nodiscard]] Isa isa() const { return isa_; }
  [[nodiscard]] WorkspacePool& workspaces() { return workspaces_; }

  void upload(lks_buffer to, const void* from, std::uint64_t bytes) override;
  void download(void* to, lks_buffer from, std::uint64_t bytes) override;
  void copy(lks_buffer to, lks_buffer from, std::uint64_t bytes) override;

 private:
  void move(void* to, const void* from, std::uint64_t bytes) const;

  plugin::Host host_;
  Isa isa_;
  WorkspacePool workspaces_;
};

class Device final : public plugin::Device {
 public:
  static int count(const plugin::Host& host);
  static void describe(const plugin::Host& host, int index, lks_device_info& info);

  Device(const plugin::Host& host, int /*index*/) : host_(host), isa_(chosen_isa(host)) {}

  [[nodiscard]] Isa isa() const { return isa_; }

  [[nodiscard]] lks_memory* allocate(std::uint64_t bytes) override {
    return static_cast<lks_memory*>(allocate_staging(bytes));
  }
  void free(lks_memory* memory) noexcept override { free_staging(memory); }
  [[nodiscard]] void* address(lks_memory* memory) noexcept override { return memory; }
  [[nodiscard]] void* allocate_staging(std::uint64_t bytes) override;
  void free_staging(void* address) noexcept override;

  [[nodiscard]] std::unique_ptr<plugin::Stream> create_stream(int /*role*/) override {
    return std::make_unique<Stream>(host_, isa_);
  }

 private:
  plugin::Host host_;
  const Isa isa_;
  const std::uint64_t limit_ = memory_limit();
  std::atomic<std::uint64_t> used_{0};
};

}  // namespace lockstep::cpu
