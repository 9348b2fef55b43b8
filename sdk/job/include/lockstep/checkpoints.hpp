// A folder of checkpoints, each of which is there whole or not at all.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include <lockstep/communicator.hpp>
#include <lockstep/state.hpp>

namespace lockstep {

struct CheckpointInfo {
  std::filesystem::path path;
  std::int64_t step = 0;
  std::optional<double> score{};
};

struct Checkpoint : CheckpointInfo {
  State state{};
};

// Which checkpoints stay after a save.
struct Retention {
  std::int64_t last = 2;
  std::int64_t best = 0;  // Besides those: the ones with the highest scores.
};

class CheckpointStore;

namespace detail {
// Whether this rank has become rank 0, and the latest save was lost with the one before.
[[nodiscard]] bool has_lost_save(CheckpointStore& store);
}  // namespace detail

// Rank 0 alone touches the folder. One thread at a time.
class CheckpointStore {
 public:
  // All ranks call this together. It makes the folder and locks it, or throws if another live job
  // or store has.
  CheckpointStore(Communicator world, const std::filesystem::path& folder,
                  Retention retention = {});
  CheckpointStore(CheckpointStore&&) noexcept;
  CheckpointStore& operator=(CheckpointStore&&) noexcept;
  ~CheckpointStore();

  // All ranks call this together, and get the newest checkpoint that is whole, or nothing if there
  // are none. A damaged one is logged. Throws if all are damaged.
  [[nodiscard]] std::optional<Checkpoint> load_latest();

  // On rank 0, waits for the state's tensors and writes it. Older checkpoints go only once it is on
  // the disk. On other ranks this does nothing.
  void save(std::int64_t step, const State& state, std::optional<double> score = {});

  // The same, but it returns once it has a copy in memory, which the store keeps for the next. It
  // does not write again what has not changed. If memory is short, it is save().
  //
  // Every call of the store but is_saving first waits for that write, as do its destructor and
  // exit(). The first call to find that it has failed throws its error. If none does, the process
  // cannot end with 0. On other ranks than 0, these do nothing and is_saving is false.
  void async_save(std::int64_t step, const State& state, std::optional<double> score = {});
  [[nodiscard]] bool is_saving();
  void wait();

 private:
  friend bool detail::has_lost_save(CheckpointStore& store);
  class Folder;

  [[nodiscard]] Folder* own_folder();  // Null on other ranks than 0.

  Communicator world_;
  std::filesystem::path path_;
  Retention retention_;
  std::unique_ptr<Folder> folder_;
  std::int64_t latest_step_ = -1;  // Of the saves that were asked for.
};

// These two need neither a job nor the lock. The list goes from the oldest to the newest, and
// leaves out any whose JSON is damaged.
[[nodiscard]] std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& folder);
[[nodiscard]] Checkpoint load_checkpoint(const Runtime& runtime, const std::filesystem::path& path);

}  // namespace lockstep
