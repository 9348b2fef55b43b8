// A reduction goes through the scratch memory in chunks. For each, a rank combines the subtrees
// that it holds and sends each peer that peer's share of them. It then combines its own share, and
// hands that out. Small tensors skip the last step: each rank's share is then the whole.
#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "collectives/steps.hpp"
#include "kernels/combine.hpp"

namespace lockstep::gpu {
namespace {

constexpr std::size_t kAlignment = 256;

// Up to this much for all peers together, a second exchange would take longer than the data does.
constexpr std::size_t kMostWholeBytes = std::size_t{256} << 10U;

constexpr std::size_t aligned(std::size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

class TreeReduction {
 public:
  TreeReduction(Steps& steps, const lks_collective& collective, const Place& place)
      : steps_(steps),
        collective_(collective),
        place_(place),
        layout_(place.size, collective.kind == LKS_SHARD_SUM ? collective.shards : place.size),
        held_(plugin::part_of(layout_.shards, place.size, place.rank)),
        bytes_(collective.count * plugin::type_size(collective.type)),
        scatters_(collective.kind == LKS_REDUCE_SCATTER),
        in_shares_(!scatters_ && bytes_ * (place.size - 1) > kMostWholeBytes) {}

  void add() {
    // The buffers of a share's size that a chunk needs: for the rank's own subtrees, for the
    // peers', for a result with no output, and for the parts of a tree too wide for one launch.
    const std::size_t shares = in_shares_ ? place_.size : 1;
    const std::size_t levels = std::cmp_greater(layout_.shards, kMostTerms)
                                   ? std::bit_width(static_cast<unsigned>(layout_.shards))
                                   : 0;
    const std::size_t buffers =
        (layout_.most_places + 2 * levels) * shares + layout_.subtrees.size() + 1;
    const bool needs_scratch = place_.size > 1 || levels > 0;
    const std::size_t longest =
        needs_scratch ? place_.scratch_bytes / buffers / kAlignment * kAlignment : aligned(bytes_);
    if (longest == 0) {
      throw plugin::Error(
          LKS_OUT_OF_MEMORY,
          fmt::format("the option scratch_kib is too small for {} ranks and {} shards", place_.size,
                      layout_.shards));
    }
    for (begin_ = 0; begin_ < bytes_; begin_ = end_) {
      end_ = std::min(bytes_, begin_ + longest * shares);
      share_ = aligned((end_ - begin_ + shares - 1) / shares);
      free_ = place_.scratch;
      add_chunk();
    }
  }

 private:
  struct Piece {
    std::size_t offset;  // In the inputs.
    std::size_t bytes;
  };

  [[nodiscard]] bool wants_result(int rank) const {
    return collective_.kind != LKS_REDUCE || rank == collective_.root;
  }

  // What a rank combines of this chunk.
  [[nodiscard]] Piece piece_of(int rank) const {
    if (!in_shares_)
      return {begin_ + (scatters_ ? rank * bytes_ : 0), wants_result(rank) ? end_ - begin_ : 0};
    const std::size_t offset = std::min(begin_ + rank * share_, end_);
    return {offset, std::min(share_, end_ - offset)};
  }

  [[nodiscard]] std::byte* take(std::size_t bytes) {
    return std::exchange(free_, free_ + aligned(bytes));
  }

  [[nodiscard]] std::vector<Term> leaves(plugin::Range shards, std::size_t offset) const {
    std::vector<Term> terms;
    for (std::int64_t shard = shards.begin; shard < shards.end; ++shard) {
      terms.push_back(
          {{shard, shard + 1}, Pointer(collective_.inputs[shard - held_.begin]).as() + offset});
    }
    return terms;
  }

  // NOLINTNEXTLINE(misc-no-recursion): as deep as the tree.
  void add_combination(std::byte* out, std::vector<Term> terms, std::size_t bytes) {
    if (terms.size() == 1) return steps_.copy(out, terms[0].data, bytes);
    std::byte* const mark = free_;
    if (terms.size() > kMostTerms) {
      std::vector<Term> halves;
      for (const auto child : collectives::children_of(terms)) {
        std::byte* partial = take(bytes);
        add_combination(partial, {child.begin(), child.end()}, bytes);
        halves.push_back({{child.front().shards.begin, child.back().shards.end}, partial});
      }
      terms = std::move(halves);
    }
    steps_.add([&stream = steps_.stream(), type = collective_.type,
                reduction = collective_.reduction, out, terms = std::move(terms),
                bytes] { combine(stream, type, reduction, out, terms, bytes); });
    free_ = mark;
  }

  // Where this chunk of one of the rank's own subtrees is.
  [[nodiscard]] const std::byte* chunk_of(plugin::Range shards) {
    std::vector<Term> terms = leaves(shards, begin_);
    if (terms.size() == 1) return terms[0].data;
    std::byte* combined = take(end_ - begin_);
    add_combination(combined, std::move(terms), end_ - begin_);
    return combined;
  }

  void add_chunk() {
    std::byte* const output = Pointer(collective_.output).as();
    if (place_.size == 1)
      return add_combination(output + begin_, leaves(held_, begin_), end_ - begin_);

    const Piece own = piece_of(place_.rank);
    std::vector<Transfer> transfers;
    std::vector<Term> terms;
    for (const auto& subtree : layout_.subtrees) {
      if (subtree.rank != place_.rank) {
        terms.push_back({subtree.shards, take(own.bytes)});
        transfers.push_back({false, terms.back().data, own.bytes, subtree.rank});
        continue;
      }
      const std::byte* chunk = chunk_of(subtree.shards);
      terms.push_back({subtree.shards, chunk + (own.offset - begin_)});
      for (int peer = 0; peer < place_.size; ++peer) {
        const Piece piece = piece_of(peer);
        if (peer != place_.rank)
          transfers.push_back({true, chunk + (piece.offset - begin_), piece.bytes, peer});
      }
    }
    steps_.exchange(std::move(transfers));

    std::byte* result =
        wants_result(place_.rank) ? output + (scatters_ ? begin_ : own.offset) : take(own.bytes);
    add_combination(result, std::move(terms), own.bytes);
    if (in_shares_) hand_out(result, own.bytes);
  }

  void hand_out(const std::byte* result, std::size_t bytes) {
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < place_.size; ++peer) {
      if (peer == place_.rank) continue;
      const Piece theirs = piece_of(peer);
      if (wants_result(peer)) transfers.push_back({true, result, bytes, peer});
      if (wants_result(place_.rank))
        transfers.push_back(
            {false, Pointer(collective_.output).as() + theirs.offset, theirs.bytes, peer});
    }
    steps_.exchange(std::move(transfers));
  }

  Steps& steps_;
  const lks_collective& collective_;
  const Place& place_;
  const collectives::TreeLayout layout_;
  const plugin::Range held_;
  const std::size_t bytes_;  // Of the output.
  const bool scatters_;
  const bool in_shares_;

  // Of the current chunk.
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::size_t share_ = 0;
  std::byte* free_ = nullptr;  // The rest of the scratch memory.
};

}  // namespace

void add_tree_reduction(Steps& steps, const lks_collective& collective, const Place& place) {
  TreeReduction(steps, collective, place).add();
}

}  // namespace lockstep::gpu
