// Collectives between GPUs, one for each rank.
#pragma once

#include <memory>
#include <vector>

#include <lockstep/plugin/collectives.hpp>

#include "collectives/steps.hpp"

namespace lockstep::gpu {

inline constexpr lks_option kNcclOption{sizeof(lks_option), LKS_OPTION_TEXT, "nccl", vendor::kNccl,
                                        "The name or path of the library for collectives"};
inline constexpr lks_option kScratchOption{
    sizeof(lks_option), LKS_OPTION_INTEGER, "scratch_kib", "65536",
    "Device memory that a communicator keeps for reductions"};

class Communicator final : public plugin::Communicator {
 public:
  Communicator(Device& device, const lks_group& group);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() override;

  [[nodiscard]] std::unique_ptr<plugin::Request> start(plugin::Stream& stream,
                                                       const lks_collective& collective) override;
  void abort(const char* cause) noexcept override;
  void check() override;

 private:
  class Request;

  // The events around a collective.
  struct Marks {
    explicit Marks(Device& device) : before(device), after(device) {}

    Event before;
    Event after;
  };

  void connect(Stream& stream);

  Device& device_;
  Scratch scratch_;
  const Place place_;
  std::shared_ptr<Link> link_;  // Null in a job of one rank.
  std::vector<std::unique_ptr<Marks>> spare_marks_;
  std::vector<std::unique_ptr<Marks>> spent_marks_;  // Of failed requests. They may be pending.

  std::mutex mutex_;
  std::optional<std::string> abort_cause_;  // Guarded by mutex_.
};

}  // namespace lockstep::gpu
