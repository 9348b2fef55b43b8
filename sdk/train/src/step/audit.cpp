#include <fmt/format.h>

#include <algorithm>
#include <set>

#include <lockstep/detail/audit.hpp>
#include <lockstep/detail/sharing.hpp>
#include <lockstep/detail/transaction.hpp>

namespace lockstep::detail {
namespace {

constexpr int kRounds = 3;

}  // namespace

std::shared_ptr<Audit> Audit::open(const Communicator& world, int shards) {
  return world.runtime().settings().audit > 0 || heals(world)
             ? std::make_shared<Audit>(world, shards)
             : nullptr;
}

Audit::Audit(Communicator world, int shards)
    : world_(std::move(world)), shards_(shards), period_(world_.runtime().settings().audit) {}

int Audit::owner(std::int64_t step) const {
  if (step == trial_step_) return world_.size() - 1;
  return static_cast<int>(step / period_ % world_.size());
}

int Audit::shard_of(std::int64_t step) const {
  const Range held = part_of(shards_, world_.size(), owner(step));
  if (step == trial_step_) return static_cast<int>(held.begin);
  return static_cast<int>(held.begin + step / period_ / world_.size() % held.size());
}

bool Audit::is_deciding(std::int64_t step) const {
  return step == step_ && failed_rounds_ > 0 && generation_ == generation_of(world_);
}

int Audit::copied_shard(std::int64_t step) const {
  if (!is_due(step)) return -1;
  const int distance = (world_.rank() + world_.size() - owner(step)) % world_.size();
  const bool copies = world_.size() == 1 || distance == 1 || (distance == 2 && is_deciding(step));
  return copies ? shard_of(step) : -1;
}

void Audit::begin(std::int64_t step) {
  if (!is_deciding(step)) {
    failed_rounds_ = 0;
    digests_.clear();
  }
  step_ = step;
  generation_ = generation_of(world_);
  awaits_copy_ = copied_shard(step) >= 0;
  of_copy_ = of_own_ = 0;
  noted_ = nullptr;
}

bool Audit::open_shard(int shard) {
  const bool is_audited = is_due(step_) && shard == shard_of(step_);
  const bool is_copy = is_audited && std::exchange(awaits_copy_, false);
  noted_ = is_copy ? &of_copy_ : is_audited ? &of_own_ : nullptr;
  return is_copy;
}

// The order in which they come makes no difference.
void Audit::note(const std::string& name, std::uint64_t digest) {
  *noted_ += (std::hash<std::string>()(name) | 1U) * digest;
}

bool Audit::passes() {
  if (!is_due(step_)) return true;
  State::List own;
  if (copied_shard(step_) >= 0) own.emplace_back(of_copy_);
  if (world_.rank() == owner(step_)) own.emplace_back(of_own_);
  std::set<std::uint64_t> seen;
  for (int rank = 0; const State& theirs : gather_states(world_, own)) {
    for (const State& digest : theirs.as<State::List>())
      seen.insert(digests_[rank].emplace_back(digest.as<std::uint64_t>()));
    ++rank;
  }
  if (failed_rounds_ == 0 && seen.size() == 1) return true;
  if (++failed_rounds_ < kRounds) return false;
  if (step_ != trial_step_) decide();
  judge_newcomer();
  failed_rounds_ = 0;
  return true;
}

// It is let in if the model does not repeat on the others either.
void Audit::judge_newcomer() const {
  std::set<std::uint64_t> of_others;
  for (const auto& [rank, digests] : digests_) {
    if (rank != owner(step_)) of_others.insert(digests.begin(), digests.end());
  }
  if (of_others.size() != 1) return;
  const std::string why = fmt::format(
      "shard {} of step {} gives another gradient there than on the others. It has another kind of "
      "hardware, or lacks something that the program has changed outside its state.",
      shard_of(step_), step_);
  if (world_.rank() == owner(step_)) withdraw(world_, why);
  throw Error(ErrorCode::peer_failed, "a replacement cannot join: " + why, owner(step_));
}

void Audit::decide() const {
  const std::string subject =
      fmt::format("the audit of step {} has found that shard {}", step_, shard_of(step_));
  std::vector<int> ranks;
  std::vector<int> unsteady;
  std::map<std::uint64_t, std::vector<int>> steady;  // By their digest.
  for (const auto& [rank, digests] : digests_) {
    ranks.push_back(rank);
    const bool repeats = std::ranges::count(digests, digests.front()) == std::ssize(digests);
    (repeats ? steady[digests.front()] : unsteady).push_back(rank);
  }

  if (ranks.size() == 1) {
    const std::vector<std::uint64_t>& all = digests_.begin()->second;
    if (std::ranges::count(all, all.back()) + 1 == std::ssize(all))
      blame(ranks,
            fmt::format("{} once gave another gradient on rank 0 than it does now", subject));
  } else if (unsteady.size() == 1 && steady.size() == 1) {
    blame(unsteady, fmt::format("{} does not repeat on rank {}, though it does on another", subject,
                                unsteady[0]));
  } else if (unsteady.empty() && ranks.size() == 2) {
    blame(ranks, fmt::format("{} gives one gradient on rank 0 and another on rank 1, and there is "
                             "no third rank to decide",
                             subject));
  } else if (unsteady.empty() && steady.size() == 2) {
    const auto odd =
        std::ranges::min_element(steady, {}, [](const auto& each) { return each.second.size(); });
    blame(odd->second, fmt::format("{} gives another gradient on rank {} than on two others",
                                   subject, odd->second[0]));
  }
  throw Error(
      ErrorCode::failed,
      unsteady.empty()
          ? subject + " gives each rank another gradient. The model or the data depend on the rank."
          : subject +
                " does not give the same gradient twice, even on one rank. That is the "
                "model's or the data's doing, and not the hardware's: look for a "
                "generator of their own, state that a pass changes, or an operation "
                "that is not deterministic.");
}

void Audit::blame(const std::vector<int>& ranks, const std::string& cause) const {
  const std::string message =
      cause + ". Unless the model treats ranks differently, that is a hardware fault.";
  if (std::ranges::count(ranks, world_.rank()) == 0)
    throw Error(ErrorCode::peer_failed, message, ranks.front());
  report_fault(world_, cause);
  throw Error(ErrorCode::device_lost, message, world_.rank());
}

}  // namespace lockstep::detail
