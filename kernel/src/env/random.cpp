#include <lockstep/error.hpp>
#include <lockstep/plugin/philox.h>
#include <lockstep/random.hpp>

namespace lockstep {
namespace {

std::uint64_t half(const lks_philox_block& block, std::size_t index) {
  return block.words[2 * index] | std::uint64_t{block.words[2 * index + 1]} << 32U;
}

// Hashes a word into a stream's 128-bit identity: Philox, keyed by the word, encrypts the identity,
// which is then mixed back in (the Davies-Meyer construction).
void absorb(RandomPosition& identity, std::uint64_t word) {
  const lks_philox_block block = lks_philox(word, identity.stream, identity.key);
  identity.key ^= half(block, 0);
  identity.stream ^= half(block, 1);
}

RandomPosition derived(const RandomPosition& parent, std::string_view purpose,
                       std::uint64_t index) {
  RandomPosition identity{.key = parent.key, .stream = parent.stream};
  absorb(identity, purpose.size());
  for (std::size_t start = 0; start < purpose.size(); start += sizeof(std::uint64_t)) {
    std::uint64_t word = 0;
    for (const char letter : purpose.substr(start, sizeof(word))) {
      word = word << 8U | static_cast<unsigned char>(letter);
    }
    absorb(identity, word);
  }
  absorb(identity, index);
  return identity;
}

}  // namespace

RandomStream::RandomStream(std::uint64_t seed, std::string_view purpose, std::uint64_t index)
    : position_(derived({.key = seed}, purpose, index)) {}

RandomStream RandomStream::derive(std::string_view purpose, std::uint64_t index) const {
  return RandomStream(derived(position_, purpose, index));
}

RandomPosition RandomStream::take(std::uint64_t count) noexcept {
  const RandomPosition start = position_;
  position_.counter += count / 4 + (count % 4 != 0 ? 1 : 0);
  return start;
}

std::uint64_t RandomStream::next() noexcept {
  return half(lks_philox(position_.key, position_.stream, position_.counter++), 0);
}

std::uint64_t RandomStream::next_below(std::uint64_t bound) {
  if (bound == 0) throw Error(ErrorCode::invalid_argument, "next_below needs a bound above 0");
  // The lowest (2^64 mod bound) values would make small results more likely.
  const std::uint64_t excess = (0 - bound) % bound;
  while (true) {
    if (const std::uint64_t value = next(); value >= excess) return value % bound;
  }
}

}  // namespace lockstep
