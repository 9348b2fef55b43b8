// Where the terms of a shard sum are, for the plugins that add them up.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <lockstep/plugin/shard_tree.hpp>

namespace lockstep::collectives {

// Which rank holds which subtrees.
struct TreeLayout {
  TreeLayout(int ranks, int shard_count) : shards(shard_count) {
    for (int rank = 0; rank < ranks; ++rank) {
      std::size_t place = 0;
      for (const plugin::Range subtree :
           plugin::subtrees_of(plugin::part_of(shards, ranks, rank), shards)) {
        subtrees.push_back({subtree, rank, place++});
      }
      most_places = std::max(most_places, place);
    }
  }

  struct Subtree {
    plugin::Range shards;
    int rank;
    std::size_t place;  // Among those of its rank.
  };

  int shards;
  std::vector<Subtree> subtrees;  // In order.
  std::size_t most_places = 0;
};

// Where the result for one whole subtree is.
struct Term {
  plugin::Range shards;
  const std::byte* data;
};

// Divides two or more terms, which in order make up one subtree, between its children.
inline std::array<std::span<const Term>, 2> children_of(std::span<const Term> terms) {
  const std::int64_t split =
      plugin::split_of({terms.front().shards.begin, terms.back().shards.end});
  std::size_t left = 1;
  while (terms[left].shards.begin != split) ++left;
  return {terms.first(left), terms.subspan(left)};
}

}  // namespace lockstep::collectives
