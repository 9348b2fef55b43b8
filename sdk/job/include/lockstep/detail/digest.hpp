// Tells bytes apart, about as fast as memory gives them. It may change at any time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include <lockstep/tensor.hpp>

namespace lockstep::detail {

using Digest = std::array<std::uint64_t, 2>;

// XXH3, with 128 bits.
[[nodiscard]] Digest digest_of_bytes(std::span<const std::byte> bytes,
                                     std::uint64_t seed = 0) noexcept;

// Of its bytes. It waits for them.
[[nodiscard]] std::uint64_t digest_of_tensor(const Tensor& tensor, std::uint64_t seed = 0);

}  // namespace lockstep::detail
