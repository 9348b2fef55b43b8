#include "run/coordinator.hpp"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

namespace lockstep::cli {

Coordinator::Coordinator(int ranks, int max_healings) : max_healings_(max_healings) {
  generation_.members.resize(ranks);
  std::iota(generation_.members.begin(), generation_.members.end(), 0);
}

std::vector<int> Coordinator::survivors() const {
  std::vector<int> ranks = generation_.members;
  std::erase_if(ranks, [&](int rank) { return lost_.contains(rank); });
  return ranks;
}

std::vector<int> Coordinator::awaited() const {
  std::vector<int> ranks = survivors();
  std::erase_if(ranks, [&](int rank) { return reports_.contains(rank); });
  return ranks;
}

void Coordinator::lose(int member) {
  lost_.insert(member);
  reports_.erase(member);
  break_generation();
}

void Coordinator::report(int member, const Report& report) {
  reports_[member] = report;
  if (!report.is_between_steps) break_generation();
}

void Coordinator::give_up(const std::string& why) {
  if (refusal_.empty()) refusal_ = why;
}

bool Coordinator::decide() {
  if (lost_.size() == generation_.members.size()) give_up("no rank is left");
  if (is_broken_ && healings_ == max_healings_)
    give_up("it has reached --max-healings, which is " + std::to_string(max_healings_));
  if (!refusal_.empty() || reports_.size() + lost_.size() < generation_.members.size())
    return false;

  const auto reports = std::views::values(reports_);
  detail::Generation next{generation_.number + 1, survivors(),
                          std::ranges::min(reports, {}, &Report::held).held,
                          generation_.resized_at};
  if (next.committed < next.resized_at) {
    for (const int rank :
         generation_.members | std::views::reverse | std::views::take(generation_.newcomers))
      next.newcomers += lost_.contains(rank) ? 0 : 1;
  }
  if (next.newcomers == std::ssize(next.members)) give_up("no rank that is left has the state");
  if (is_broken_ && lost_.empty() && healings_ > 0 && next.committed == generation_.committed)
    give_up("the same transaction fails again, though no rank is lost");
  if (!refusal_.empty()) return false;

  if (std::ranges::all_of(reports, &Report::is_between_steps)) {
    leaving.erase(next.members.front());  // Rank 0 stays rank 0 for as long as it lives.
    std::erase_if(next.members, [&](int rank) { return leaving.contains(rank); });
    next.members.insert(next.members.end(), joining.begin(), joining.end());
    next.resized_at = next.committed + 1;
    next.newcomers = static_cast<int>(joining.size());
    joining.clear();
    leaving.clear();
  }
  generation_ = std::move(next);
  healings_ += std::exchange(is_broken_, false) ? 1 : 0;
  for (const int rank : std::exchange(lost_, {})) leaving.erase(rank);
  reports_.clear();
  return true;
}

}  // namespace lockstep::cli
