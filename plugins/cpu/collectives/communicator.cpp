#include "collectives/communicator.hpp"

#include <fmt/format.h>

#include "collectives/messages.hpp"
#include "collectives/movement.hpp"

namespace lockstep::cpu {

std::unique_ptr<plugin::Request> Communicator::start(plugin::Stream& stream,
                                                     const lks_collective& collective) {
  if (group_.has_failed()) group_.throw_first_cause();
  switch (collective.kind) {
    case LKS_BARRIER: return std::make_unique<Rounds>(group_, collective);
    case LKS_BROADCAST:
    case LKS_ALL_GATHER:
    case LKS_ALL_TO_ALL: return std::make_unique<Movement>(group_, collective);
    case LKS_ALL_REDUCE:
    case LKS_REDUCE:
    case LKS_REDUCE_SCATTER:
    case LKS_SHARD_SUM:
      return start_reduction(group_, collective, layout_of(collective), scratch_,
                             static_cast<Stream&>(stream).host());
    case LKS_SEND:
    case LKS_RECEIVE:
    case LKS_SEND_RECEIVE: return std::make_unique<Messages>(group_, collective);
    default: throw plugin::Error(LKS_UNSUPPORTED, "the cpu backend does not know this collective");
  }
}

void Communicator::check() {
  if (group_.has_failed()) group_.throw_first_cause();
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (group_.is_alive(rank) || group_.has_left(rank)) continue;
    group_.raise({LKS_PEER_FAILED, fmt::format("rank {} died", rank), rank});
  }
}

const TreeLayout& Communicator::layout_of(const lks_collective& collective) {
  if (collective.kind != LKS_SHARD_SUM) return by_rank_;
  if (by_shard_ && by_shard_->shards == collective.shards) return *by_shard_;
  return by_shard_.emplace(group_.size(), collective.shards);
}

}  // namespace lockstep::cpu
