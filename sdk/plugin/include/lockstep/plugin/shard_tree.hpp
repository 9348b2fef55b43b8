// The fixed order of the shard sum, and how shards are dealt out.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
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

// Which rank holds which subtrees.
struct TreeLayout {
  TreeLayout(int ranks, int shard_count) : shards(shard_count) {
    for (int rank = 0; rank < ranks; ++rank) {
      std::size_t place = 0;
      for (const Range subtree : subtrees_of(part_of(shards, ranks, rank), shards)) {
        subtrees.push_back({subtree, rank, place++});
      }
      most_places = std::max(most_places, place);
    }
  }

  struct Subtree {
    Range shards;
    int rank;
    std::size_t place;  // Among those of its rank.
  };

  int shards;
  std::vector<Subtree> subtrees;  // In order.
  std::size_t most_places = 0;
};

// Where the result for one whole subtree is.
struct Term {
  Range shards;
  const std::byte* data;
};

// Divides two or more terms, which in order make up one subtree, between its children.
inline std::array<std::span<const Term>, 2> children_of(std::span<const Term> terms) {
  const std::int64_t split = split_of({terms.front().shards.begin, terms.back().shards.end});
  std::size_t left = 1;
  while (terms[left].shards.begin != split) ++left;
  return {terms.first(left), terms.subspan(left)};
}

}  // namespace lockstep::plugin
