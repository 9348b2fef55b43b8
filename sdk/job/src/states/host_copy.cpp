#include "states/host_copy.hpp"

#include <sys/mman.h>

#include <algorithm>

#include <lockstep/detail/backend.hpp>
#include <lockstep/os/memory.hpp>

namespace lockstep::detail {
namespace {

// On AMD's Zen, memcpy takes three times as long if its target lies a little further into a page
// than its source. So a large copy starts at the same place in one.
constexpr std::size_t kPage = 4096;

bool is_large(const Buffer& buffer) { return buffer.size() >= 16 * kPage; }

std::size_t gap_before(const Buffer& source, const std::byte* target) {
  const auto distance = reinterpret_cast<std::uintptr_t>(host_address(source)) -
                        reinterpret_cast<std::uintptr_t>(target);
  return is_large(source) ? distance % kPage : 0;
}

}  // namespace

std::optional<HostTensors> HostCopy::of(const NamedTensors& tensors) {
  std::size_t total = 0;
  for (const auto& [name, tensor] : tensors)
    total += tensor.buffer().size() + (is_large(tensor.buffer()) ? kPage : 0);
  if (!reserve(total)) return std::nullopt;

  constexpr std::size_t kMostPinned = std::size_t{64} << 20U;
  HostTensors copies;
  std::span<std::byte> rest = memory_;
  for (const auto& [name, tensor] : tensors) {
    const Buffer& buffer = tensor.buffer();
    rest = rest.subspan(gap_before(buffer, rest.data()));
    const bool is_visible = (tensor.runtime().device().flags & LKS_DEVICE_HOST_ADDRESSABLE) != 0;
    const std::size_t most = is_visible ? buffer.size() : kMostPinned;
    for (std::size_t done = 0; done < buffer.size(); done += most) {
      const std::size_t size = std::min(most, buffer.size() - done);
      tensor.runtime().read(rest.subspan(done, size), buffer.slice(done, size));
    }
    copies.emplace(name, HostTensor{tensor.type(), tensor.shape(), rest.first(buffer.size())});
    rest = rest.subspan(buffer.size());
  }
  return copies;
}

bool HostCopy::reserve(std::size_t size) {
  if (size <= memory_.size()) return true;
  release();
  if (size > os::available_memory() / 2) return false;
  size += size / 8;  // For a state that grows a little. Pages that are not touched cost nothing.
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) return false;
  madvise(address, size, MADV_HUGEPAGE);
  madvise(address, size, MADV_WIPEONFORK);  // A loader's worker would hold on to the old pages.
  memory_ = {static_cast<std::byte*>(address), size};
  return true;
}

void HostCopy::release() {
  if (!memory_.empty()) munmap(memory_.data(), memory_.size());
  memory_ = {};
}

}  // namespace lockstep::detail
