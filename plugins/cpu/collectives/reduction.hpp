// The collectives that combine: all-reduce, reduce, reduce-scatter and the shard sum.
//
// All follow the shard tree; the first three treat each rank as one shard. A rank offers the whole
// subtrees that it holds, already combined. Then either each rank that wants a piece combines all
// of it, or each combines a share and a second round hands the shares out. Both give the same bits.
#pragma once

#include <cstddef>
#include <vector>

#include <lockstep/plugin/host.hpp>

#include "collectives/combine.hpp"
#include "collectives/rounds.hpp"

namespace lockstep::cpu {

// Which rank offers which subtrees.
struct TreeLayout {
  TreeLayout(int ranks, int shard_count);

  struct Subtree {
    plugin::Range shards;
    int rank;
    std::size_t place;  // Among those of its rank.
  };

  int shards;
  std::vector<Subtree> subtrees;  // In order.
  std::size_t most_places = 0;
};

// What a reduction would otherwise allocate each time. Only one is open at a time.
struct ReductionScratch {
  std::vector<Term> inputs;
  std::vector<Term> offered;
};

class Reduction final : public Rounds {
 public:
  Reduction(Group& group, const lks_collective& collective, const TreeLayout& layout,
            ReductionScratch& scratch, const plugin::Host& host);

 private:
  void offer() override;
  bool collect() override;

  void offer_subtrees();
  [[nodiscard]] plugin::Range share_of(int rank) const;
  [[nodiscard]] std::size_t slot_bytes() const { return layout_.most_places * parts_ * piece_; }

  const TreeLayout& layout_;
  ReductionScratch& scratch_;
  const plugin::Host& host_;
  const Combiner combine_;
  const std::size_t element_;  // Its size.
  const std::size_t bytes_;    // Of the output.
  const std::size_t parts_;    // Each input holds this many outputs' worth.
  const bool in_shares_;
  const bool wants_result_;
  std::byte* const output_;
  std::size_t done_ = 0;
  std::size_t piece_ = 0;
  bool handing_out_ = false;
};

}  // namespace lockstep::cpu
