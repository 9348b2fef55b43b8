// Allocating, running out, and copying.
#include <algorithm>
#include <cstring>

#include "check/checks.hpp"

namespace lockstep::check {
namespace {

void expect_aligned(const char* what, const void* address, std::uint64_t alignment) {
  if (address == nullptr || reinterpret_cast<std::uintptr_t>(address) % alignment != 0)
    fail("{} is at {}, which is not aligned to {} bytes", what, address, alignment);
}

std::string check_memory(const BarePlugin& plugin) {
  const Fixture fixture(plugin);
  std::vector<Owned<lks_memory>> allocations;
  std::vector<Owned<std::byte>> stagings;
  std::vector<std::span<std::byte>> visible;
  for (const std::size_t size : {1, 3, 8, 100, 100, 256, 4097, 1 << 20}) {
    auto memory = fixture.allocate(size);
    if (std::ranges::count(allocations, memory) > 0) fail("two allocations have the same handle");
    if (fixture.has(LKS_DEVICE_HOST_ADDRESSABLE)) {
      entering("memory_address");
      void* address = fixture.backend.memory_address(fixture.device(), memory.get());
      expect_aligned("an allocation", address, fixture.info.alignment);
      visible.emplace_back(static_cast<std::byte*>(address), size);
    }
    allocations.push_back(std::move(memory));
    visible.emplace_back(stagings.emplace_back(fixture.allocate_staging(size)).get(), size);
    expect_aligned("staging memory", visible.back().data(), 64);
  }
  for (std::size_t i = 0; i < visible.size(); ++i)
    std::ranges::copy(pattern(visible[i].size(), i), visible[i].begin());
  for (std::size_t i = 0; i < visible.size(); ++i)
    expect_bytes("allocations overlap", visible[i], pattern(visible[i].size(), i));
  return {};
}

// Copies `size` bytes by each of the three calls, between ranges that have bytes on both sides.
void copy_once(const Fixture& fixture, lks_stream* stream, std::size_t size, std::size_t to,
               std::size_t from) {
  const std::size_t whole = size + 128;
  const Bytes source = pattern(whole, size);
  const Bytes background = pattern(whole, size + 1);
  Bytes expected = background;
  std::copy_n(&source[from], size, &expected[to]);
  const auto what = [&](const char* entry) {
    return fmt::format("after {} of {} bytes from offset {} to offset {}", entry, size, from, to);
  };

  const auto origin = fixture.holding(stream, source);
  expect_bytes(fmt::format("after an upload and a download of {} bytes", whole),
               fixture.read(stream, {origin.get(), 0}, whole), source);
  const auto staging = fixture.allocate_staging(whole);
  std::ranges::copy(background, staging.get());
  fixture.download(stream, staging.get() + to, {origin.get(), from}, size);
  fixture.finish(stream);
  expect_bytes(what("a download"), {staging.get(), whole}, expected);

  const auto target = fixture.holding(stream, background);
  std::ranges::copy(source, staging.get());
  fixture.upload(stream, {target.get(), to}, staging.get() + from, size);
  fixture.finish(stream);
  expect_bytes(what("an upload"), fixture.read(stream, {target.get(), 0}, whole), expected);

  fixture.write(stream, {target.get(), 0}, background);
  fixture.copy(stream, {target.get(), to}, {origin.get(), from}, size);
  fixture.finish(stream);
  expect_bytes(what("a copy"), fixture.read(stream, {target.get(), 0}, whole), expected);
  expect_bytes(what("a copy") + ", in its source", fixture.read(stream, {origin.get(), 0}, whole),
               source);

  if (!fixture.has(LKS_DEVICE_HOST_ADDRESSABLE)) return;
  const auto* address =
      static_cast<std::byte*>(fixture.backend.memory_address(fixture.device(), target.get()));
  expect_bytes(what("a copy") + ", at its memory_address", {address, whole}, expected);
}

void keep_apart(const Fixture& fixture) {
  constexpr std::size_t kSize = 1000;
  std::vector<Owned<lks_memory>> all(16);
  for (std::size_t i = 0; i < all.size(); ++i)
    all[i] = fixture.holding(fixture.stream(), pattern(kSize, i));
  for (std::size_t i = 0; i < all.size(); ++i)
    expect_bytes("allocations overlap", fixture.read(fixture.stream(), {all[i].get(), 0}, kSize),
                 pattern(kSize, i));

  Bytes expected = pattern(kSize, 0);
  std::copy_n(&expected[3], 400, &expected[403]);
  fixture.copy(fixture.stream(), {all[0].get(), 403}, {all[0].get(), 3}, 400);
  fixture.finish(fixture.stream());
  expect_bytes("after a copy within one allocation",
               fixture.read(fixture.stream(), {all[0].get(), 0}, kSize), expected);
}

std::string check_copies(const BarePlugin& plugin) {
  const Fixture fixture(plugin);
  for (const int role :
       {LKS_STREAM_COMPUTE, LKS_STREAM_UPLOAD, LKS_STREAM_DOWNLOAD, LKS_STREAM_COMMUNICATION}) {
    const auto stream = fixture.create_stream(role);
    for (const std::size_t size : {1, 7, 64, 4099, 300'005}) {
      copy_once(fixture, stream.get(), size, 0, 0);
      copy_once(fixture, stream.get(), size, 67, 2);
    }
  }
  copy_once(fixture, fixture.stream(),
            std::min<std::size_t>((16 << 20) + 1, fixture.info.largest_allocation - 128), 0, 1);
  keep_apart(fixture);
  return {};
}

std::string check_errors(const BarePlugin& plugin) {
  const Fixture fixture(plugin);
  const auto expect_refusal = [](const char* entry, const Refusal& refusal) {
    if (!refusal) fail("{} gave 2^60 bytes", entry);
    if (refusal->code != LKS_OUT_OF_MEMORY)
      fail("{} of too much gave the status {}, not LKS_OUT_OF_MEMORY: {}", entry, refusal->code,
           refusal->text());
    if (refusal->device_lost != 0)
      fail("{} of too much lost the device: {}", entry, refusal->text());
  };
  constexpr std::uint64_t kTooMuch = std::uint64_t{1} << 60U;
  lks_memory* memory = nullptr;
  void* address = nullptr;
  expect_refusal("memory_allocate", attempt("memory_allocate", fixture.backend.memory_allocate,
                                            fixture.device(), kTooMuch, &memory));
  expect_refusal("staging_allocate", attempt("staging_allocate", fixture.backend.staging_allocate,
                                             fixture.device(), kTooMuch, &address));
  copy_once(fixture, fixture.stream(), 100, 0, 0);
  return {};
}

}  // namespace

Checks memory_checks() {
  return {
      {"memory", "Allocations are aligned, and apart from each other", "devices", check_memory},
      {"copies", "A copy moves exactly its bytes, at any offset", "events", check_copies},
      {"errors", "Running out of memory is an error with a code and a message, and harms nothing",
       "copies", check_errors}};
}

}  // namespace lockstep::check
