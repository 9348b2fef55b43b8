// Tensors in the host's memory, which any thread may read, even once their Env has ended.
#pragma once

#include <map>
#include <span>
#include <string>

#include "states/state_codec.hpp"

namespace lockstep::detail {

struct HostTensor {
  Type type;
  Shape shape;
  std::span<const std::byte> bytes;
};

using HostTensors = std::map<std::string, HostTensor>;

// Keeps its memory from one copy to the next, since fresh pages cost more than the copying.
class HostCopy {
 public:
  HostCopy() = default;
  HostCopy(const HostCopy&) = delete;
  HostCopy& operator=(const HostCopy&) = delete;
  ~HostCopy() { release(); }

  // Waits for the tensors. The result lasts until the next call. There is none if it would take
  // more than half of the memory that is left.
  [[nodiscard]] std::optional<HostTensors> of(const NamedTensors& tensors);

 private:
  [[nodiscard]] bool reserve(std::size_t size);
  void release();

  std::span<std::byte> memory_;
};

}  // namespace lockstep::detail
