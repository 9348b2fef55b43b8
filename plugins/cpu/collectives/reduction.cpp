#include "collectives/reduction.hpp"

#include <algorithm>

#include <lockstep/plugin/types.hpp>

#include "device.hpp"

namespace lockstep::cpu {
namespace {

// Above this, reading every rank's whole piece costs more than a second round does.
constexpr std::size_t kMostDirectBytes = 4096;

}  // namespace

TreeLayout::TreeLayout(int ranks, int shard_count) : shards(shard_count) {
  for (int rank = 0; rank < ranks; ++rank) {
    std::size_t place = 0;
    for (const plugin::Range subtree :
         plugin::subtrees_of(plugin::part_of(shards, ranks, rank), shards)) {
      subtrees.push_back({subtree, rank, place++});
    }
    most_places = std::max(most_places, place);
  }
}

Reduction::Reduction(Group& group, const lks_collective& collective, const TreeLayout& layout,
                     ReductionScratch& scratch, const plugin::Host& host)
    : Rounds(group, collective),
      layout_(layout),
      scratch_(scratch),
      host_(host),
      combine_(collective.type, collective.reduction),
      element_(plugin::type_size(collective.type)),
      bytes_(collective.count * element_),
      parts_(collective.kind == LKS_REDUCE_SCATTER ? group.size() : 1),
      in_shares_(parts_ == 1 && group.size() > 2 && bytes_ > kMostDirectBytes),
      wants_result_(collective.kind != LKS_REDUCE || collective.root == group.rank()),
      output_(Pointer(collective.output).as()) {
  const plugin::Range held = plugin::part_of(layout.shards, group.size(), group.rank());
  scratch_.inputs.clear();
  for (std::int64_t shard = held.begin; shard < held.end; ++shard) {
    scratch_.inputs.push_back(
        {{shard, shard + 1}, Pointer(collective.inputs[shard - held.begin]).as()});
  }
}

// In bytes, within the current piece.
plugin::Range Reduction::share_of(int rank) const {
  const auto element = static_cast<std::int64_t>(element_);
  const plugin::Range share =
      plugin::part_of(static_cast<std::int64_t>(piece_) / element, group().size(), rank);
  return {share.begin * element, share.end * element};
}

void Reduction::offer() {
  if (group().size() == 1) return;
  if (!handing_out_) return offer_subtrees();
  // The terms still point to the slots of the round before, which nobody can refill before this
  // one.
  const plugin::Range share = share_of(group().rank());
  combine_(slot(group().rank(), piece_), scratch_.offered, share.begin, share.size());
}

void Reduction::offer_subtrees() {
  piece_ = std::min(bytes_ - done_, Slot::kBytes / (layout_.most_places * parts_) / 64 * 64);
  const std::span<const Term> inputs = scratch_.inputs;
  scratch_.offered.clear();
  for (const auto& [shards, rank, place] : layout_.subtrees) {
    std::byte* data = slot(rank, slot_bytes()) + place * piece_;
    scratch_.offered.push_back({shards, data});
    if (rank != group().rank()) continue;
    const auto leaves = inputs.subspan(shards.begin - inputs.front().shards.begin, shards.size());
    for (std::size_t part = 0; part < parts_; ++part) {
      combine_(data + part * piece_, leaves, part * bytes_ + done_, piece_);
    }
  }
}

bool Reduction::collect() {
  if (group().size() == 1) {
    spread(host_, static_cast<std::int64_t>(bytes_), 2 * kGrain,
           [this](std::int64_t begin, std::int64_t end) {
             combine_(output_ + begin, scratch_.inputs, begin, end - begin);
           });
    return true;
  }
  handing_out_ = in_shares_ && !handing_out_;
  if (handing_out_) return false;
  if (wants_result_ && in_shares_) {
    for (int rank = 0; rank < group().size(); ++rank) {
      const plugin::Range share = share_of(rank);
      std::copy_n(slot(rank, piece_), share.size(), output_ + done_ + share.begin);
    }
  } else if (wants_result_) {
    combine_(output_ + done_, scratch_.offered, parts_ > 1 ? group().rank() * piece_ : 0, piece_);
  }
  done_ += piece_;
  return done_ == bytes_;
}

}  // namespace lockstep::cpu
