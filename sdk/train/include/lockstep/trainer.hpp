// Trains a model on any number of ranks, to the same bits.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/evaluation.hpp>
#include <lockstep/events.hpp>
#include <lockstep/optimizers.hpp>

namespace lockstep {

// What rank 0 writes to standard output. `automatic` is a bar on a terminal, and else a log.
enum class ProgressStyle : std::uint8_t { automatic, bar, log, json, none };

// In the order in which they first fire, on every rank.
enum class TrainEvent : std::uint8_t {
  train_begin,
  train_epoch_begin,
  train_batch_begin,
  train_batch_end,
  train_epoch_end,
  evaluate_begin,
  evaluate_end,
  train_end
};

struct TrainOptions {
  std::int64_t epochs = 1;
  Batching batching{};
  const Dataset* validation = nullptr;  // Evaluated after each epoch, or once if there is none.
  ProgressStyle progress = ProgressStyle::automatic;
};

// How far a trainer has come.
struct TrainState {
  std::int64_t epochs = 0;  // Finished ones, like steps.
  std::int64_t steps = 0;
  std::int64_t steps_per_epoch = 0;
  Tensor loss;            // The mean of the latest batch. Reading it waits for the device.
  double epoch_loss = 0;  // The mean of the latest epoch.
  std::vector<double> epoch_seconds;
  std::optional<Evaluation> evaluation;  // The latest.
};

// The model, the optimiser and the datasets must outlive it. One thread at a time.
class Trainer {
 public:
  Trainer(Communicator world, const Model& model, Optimizer& optimizer, const Dataset& data,
          const TrainOptions& options = {});

  // If the function throws, fit() ends with an error that gives its name.
  void on(TrainEvent event, std::string name, std::function<void(const Trainer&)> function,
          Filter filter = {});

  // Called by all ranks together, once. Starts from rank 0's parameters.
  const TrainState& fit();

  [[nodiscard]] const TrainState& state() const noexcept { return state_; }
  [[nodiscard]] const TrainOptions& options() const noexcept { return options_; }
  [[nodiscard]] const Communicator& world() const noexcept { return world_; }

 private:
  struct Workspace;

  void run_epoch(Workspace& workspace);
  void run_step(Workspace& workspace, const Tensor& indices);
  void run_evaluation();
  void emit(TrainEvent event);

  Communicator world_;
  const Model& model_;
  Optimizer& optimizer_;
  const Dataset& data_;
  TrainOptions options_;
  TrainState state_;
  Events events_;
  bool has_begun_ = false;
};

}  // namespace lockstep
