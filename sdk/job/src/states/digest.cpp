#include <xxhash.h>

#include <lockstep/detail/digest.hpp>

#include "states/pieces.hpp"

namespace lockstep::detail {

Digest digest_of_bytes(std::span<const std::byte> bytes, std::uint64_t seed) noexcept {
  const XXH128_hash_t hash = XXH3_128bits_withSeed(bytes.data(), bytes.size(), seed);
  return {hash.low64, hash.high64};
}

std::uint64_t digest_of_tensor(const Tensor& tensor, std::uint64_t seed) {
  read_in_pieces(tensor.buffer(), [&](auto piece) { seed = digest_of_bytes(piece, seed)[0]; });
  return seed;
}

}  // namespace lockstep::detail
