// Counter-based random numbers. A value follows from its stream and its place in it, and from
// nothing else: not from threads, timing or the backend.
#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep {

// Where a run of random words starts: the arguments of lks_philox.
struct RandomPosition {
  std::uint64_t key = 0;
  std::uint64_t stream = 0;
  std::uint64_t counter = 0;

  friend bool operator==(const RandomPosition&, const RandomPosition&) = default;
};

// A value type: a copy repeats what the original would give. One thread at a time.
class RandomStream {
 public:
  // Streams that differ in any of the three are independent.
  RandomStream(std::uint64_t seed, std::string_view purpose, std::uint64_t index = 0);

  // Goes on from a saved position.
  explicit RandomStream(const RandomPosition& position) : position_(position) {}

  // An independent stream, which does not depend on how much of this one has been used.
  [[nodiscard]] RandomStream derive(std::string_view purpose, std::uint64_t index = 0) const;

  // Sets aside `count` 32-bit words, for an operation, and returns where they start.
  [[nodiscard]] RandomPosition take(std::uint64_t count) noexcept;

  // Values for the host's own use. next_below is unbiased, and needs a bound above 0.
  [[nodiscard]] std::uint64_t next() noexcept;
  [[nodiscard]] std::uint64_t next_below(std::uint64_t bound);

  [[nodiscard]] const RandomPosition& position() const noexcept { return position_; }

 private:
  RandomPosition position_;
};

}  // namespace lockstep
