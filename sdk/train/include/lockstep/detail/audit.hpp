// Has one shard of a step computed twice, for the setting `audit`. It may change at any time.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/communicator.hpp>

namespace lockstep::detail {

// A shard's owner computes it for the sum, and the next rank computes a copy, before its own
// shards. If they differ, the step is computed twice more, with a third rank. One thread at a time.
class Audit {
 public:
  // Null unless the job heals or the setting is there, on which all ranks must agree.
  [[nodiscard]] static std::shared_ptr<Audit> open(const Communicator& world, int shards);

  Audit(Communicator world, int shards);

  // In that step, the last rank's first shard is audited, and that rank leaves if it differs.
  void try_newcomer(std::int64_t step) { trial_step_ = step; }

  [[nodiscard]] bool is_due(std::int64_t step) const {
    return step == trial_step_ || (period_ > 0 && step % period_ == 0);
  }

  // The shard of which this rank computes a copy in that step, or -1.
  [[nodiscard]] int copied_shard(std::int64_t step) const;

  // Before each time through the shards.
  void begin(std::int64_t step);

  // Before each backward pass. True if that is the copy, which must be left out of the sum.
  [[nodiscard]] bool open_shard(int shard);

  // Whether that pass's gradients are to be noted.
  [[nodiscard]] bool is_noting() const { return noted_ != nullptr; }
  void note(const std::string& name, std::uint64_t digest);

  // All ranks call this together, after the sum. False if they must go through the shards again. If
  // a rank is at fault, it gets ErrorCode::device_lost, and the others ErrorCode::peer_failed.
  [[nodiscard]] bool passes();

 private:
  [[nodiscard]] int owner(std::int64_t step) const;
  [[nodiscard]] int shard_of(std::int64_t step) const;
  [[nodiscard]] bool is_deciding(std::int64_t step) const;
  void judge_newcomer() const;
  [[noreturn]] void decide() const;
  [[noreturn]] void blame(const std::vector<int>& ranks, const std::string& cause) const;

  const Communicator world_;
  const int shards_;
  const std::int64_t period_;

  std::int64_t trial_step_ = -1;
  std::int64_t step_ = -1;
  bool awaits_copy_ = false;
  std::uint64_t of_copy_ = 0;
  std::uint64_t of_own_ = 0;
  std::uint64_t* noted_ = nullptr;

  int generation_ = 0;  // Of the next two, which are for step_.
  int failed_rounds_ = 0;
  std::map<int, std::vector<std::uint64_t>> digests_;  // By rank.
};

// For `seek`, in an epoch that has begun with that step. The audit may be null.
[[nodiscard]] inline std::function<int(std::int64_t)> audited_shards(const Audit* audit,
                                                                     std::int64_t first_step) {
  if (audit == nullptr) return {};
  return [=](std::int64_t batch) { return audit->copied_shard(first_step + batch); };
}

}  // namespace lockstep::detail
