// Callbacks that tell how training goes. Only rank 0 writes.
//
// Thread safety: each callback serves one trainer, which calls it on its own caller's thread.
#pragma once

#include <chrono>
#include <filesystem>

#include <lockstep/trainer.hpp>

namespace lockstep {

// What a trainer adds by itself, unless one of its callbacks shows progress.
[[nodiscard]] std::shared_ptr<Callback> progress(ProgressStyle style = ProgressStyle::automatic);

// Appends a JSON object to the file for each epoch and evaluation and, unless `every_steps` is 0,
// for steps. A job that resumes first takes back the lines that came after its checkpoint.
[[nodiscard]] std::shared_ptr<Callback> metrics_log(std::filesystem::path file,
                                                    std::int64_t every_steps = 0);

// Adds up the host's time, and logs it at train_end. It never waits for the device, whose work
// therefore counts wherever the host next waits.
class Timer final : public Callback {
 public:
  // For "train", which holds the rest, "fetch_data", "train_batch" and "evaluate".
  [[nodiscard]] Metrics seconds() const;

  [[nodiscard]] std::string name() const override { return "timer"; }
  [[nodiscard]] std::vector<Hook> hooks() override;
  [[nodiscard]] State save() const override { return seconds(); }
  void load(const State* saved) override;

 private:
  Metrics totals_;
  std::map<std::string, std::chrono::steady_clock::time_point> running_;
};

}  // namespace lockstep
