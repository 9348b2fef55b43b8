// The cpu backend's collectives.
#pragma once

#include <memory>
#include <optional>

#include <lockstep/plugin/collectives.hpp>

#include "collectives/group.hpp"
#include "collectives/reduction.hpp"
#include "device.hpp"

namespace lockstep::cpu {

class Communicator final : public plugin::Communicator {
 public:
  Communicator(Device& device, const lks_group& group)
      : group_(group), by_rank_(group.size, group.size), scratch_{device.isa()} {}

  [[nodiscard]] std::unique_ptr<plugin::Request> start(plugin::Stream& stream,
                                                       const lks_collective& collective) override;

  void abort(const char* cause) noexcept override {
    group_.fail(LKS_ABORTED, cause, group_.rank());
  }
  void check() override;

 private:
  [[nodiscard]] const TreeLayout& layout_of(const lks_collective& collective);

  Group group_;
  const TreeLayout by_rank_;
  std::optional<TreeLayout> by_shard_;  // That of the latest shard sum.
  ReductionScratch scratch_;
};

}  // namespace lockstep::cpu
