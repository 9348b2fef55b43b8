#include "device.hpp"

#include <fmt/format.h>
#include <malloc.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <new>
#include <tuple>

namespace lockstep::cpu {
namespace {

constexpr std::size_t kAlignment = 64;
constexpr std::size_t kHugePage = std::size_t{2} << 20U;

}  // namespace

void Stream::move(void* to, const void* from, std::uint64_t bytes) const {
  spread(host_, static_cast<std::int64_t>(bytes), 16 * kGrain,
         [&](std::int64_t begin, std::int64_t end) {
           std::memcpy(static_cast<std::byte*>(to) + begin,
                       static_cast<const std::byte*>(from) + begin, end - begin);
         });
}

void Stream::upload(lks_buffer to, const void* from, std::uint64_t bytes) {
  move(Pointer(to).as(), from, bytes);
}

void Stream::download(void* to, lks_buffer from, std::uint64_t bytes) {
  move(to, Pointer(from).as(), bytes);
}

void Stream::copy(lks_buffer to, lks_buffer from, std::uint64_t bytes) {
  move(Pointer(to).as(), Pointer(from).as(), bytes);
}

int Device::count(const plugin::Host& host) {
  std::ignore = chosen_isa(host);  // So that a wrong option shows without a device being opened.
  return 1;
}

void Device::describe(const plugin::Host& host, int /*index*/, lks_device_info& info) {
  info.flags = LKS_DEVICE_HOST_ADDRESSABLE;
  constexpr std::array kNames{"portable code", "AVX2", "AVX-512"};
  plugin::copy_text(info.name, fmt::format("the host, with {}",
                                           kNames.at(static_cast<std::size_t>(chosen_isa(host)))));
  info.memory_bytes = info.largest_allocation = memory_limit();
  info.alignment = kAlignment;
}

void* Device::allocate_staging(std::uint64_t bytes) {
  // Linux would promise more, and then kill the process that touches it.
  if (used_ + bytes > limit_) {
    throw plugin::Error(
        LKS_OUT_OF_MEMORY,
        fmt::format("out of host memory: {} of {} bytes are in use", used_.load(), limit_));
  }
  const bool huge = bytes >= 2 * kHugePage;
  void* address = nullptr;
  if (posix_memalign(&address, huge ? kHugePage : kAlignment, bytes) != 0) throw std::bad_alloc();
  if (huge) madvise(address, bytes, MADV_HUGEPAGE);
  used_ += malloc_usable_size(address);
  return address;
}

void Device::free_staging(void* address) noexcept {
  used_ -= malloc_usable_size(address);
  std::free(address);
}

}  // namespace lockstep::cpu
