// Hands a buffer's bytes to the host without a second copy of all of them.
#pragma once

#include <algorithm>
#include <functional>

#include <lockstep/detail/backend.hpp>

namespace lockstep::detail {

// Small enough to stay in a cache between being summed and being written.
inline constexpr std::size_t kPieceBytes = std::size_t{4} << 20U;

using ByteSink = std::function<void(std::span<const std::byte>)>;

// Waits for the buffer. Nothing may write it meanwhile, and the sink may submit or throw.
inline void read_in_pieces(const Buffer& buffer, const ByteSink& sink) {
  const Runtime& runtime = buffer.runtime();
  const bool is_visible = (runtime.device().flags & LKS_DEVICE_HOST_ADDRESSABLE) != 0;
  std::vector<std::byte> copy(is_visible ? 0 : std::min(kPieceBytes, buffer.size()));
  for (std::size_t done = 0; done < buffer.size(); done += kPieceBytes) {
    const Buffer piece = buffer.slice(done, std::min(kPieceBytes, buffer.size() - done));
    std::span<std::byte> bytes(copy.data(), piece.size());
    if (is_visible) {
      const Use use = reads(piece);
      await(runtime, {&use, 1},
            [&](const Context& context) { bytes = {context.bindings[0].host, piece.size()}; });
    } else {
      runtime.read(bytes, piece);
    }
    sink(bytes);
  }
}

}  // namespace lockstep::detail
