// The fixed order of the shard sum, and how shards are dealt out.
//
// Thread safety: nothing here has shared state.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

namespace lockstep::plugin {

// The numbers from begin up to, and without, end.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] constexpr std::int64_t size() const { return end - begin; }
  friend constexpr bool operator==(Range, Range) = default;
};

// Cuts `total` items into consecutive parts, of which the first (total mod parts) get one more.
// This deals both samples to shards and shards to ranks.
constexpr Range part_of(std::int64_t total, std::int64_t parts, std::int64_t index) {
  const auto start = [&](std::int64_t i) {
    return i * (total / parts) + std::min(i, total % parts);
  };
  return {start(index), start(index + 1)};
}

// Where a subtree of two or more shards divides into its two children. Adding neighbours level by
// level gives the left child the largest power of two that leaves the right one something.
constexpr std::int64_t split_of(Range subtree) {
  const auto left = std::bit_floor(static_cast<std::uint64_t>(subtree.size() - 1));
  return subtree.begin + static_cast<std::int64_t>(left);
}

// The fewest whole subtrees that make up `held`, in order: all that their holder may add up alone.
inline std::vector<Range> subtrees_of(Range held, std::int64_t shards) {
  std::vector<Range> subtrees;
  while (held.size() > 0) {
    Range subtree{0, shards};
    while (subtree.begin != held.begin || subtree.end > held.end) {
      const std::int64_t split = split_of(subtree);
      (held.begin < split ? subtree.end : subtree.begin) = split;
    }
    subtrees.push_back(subtree);
    held.begin = subtree.end;
  }
  return subtrees;
}

}  // namespace lockstep::plugin
