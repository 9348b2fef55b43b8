// A small training job.
#pragma once

#include "support/ranks.hpp"
#include "support/surroundings.hpp"
#include "support/values.hpp"

namespace lockstep::test {

inline constexpr int kSamples = 23;

// Two classes, by the sign of the first input.
inline TensorDataset signs(const Runtime& runtime, std::int64_t samples = kSamples) {
  const Doubles inputs = noise(samples * 3, 1);
  Indices labels;
  for (std::size_t i = 0; i < inputs.size(); i += 3) labels.push_back(inputs[i] > 0 ? 1 : 0);
  return {tensor_of(runtime, inputs, {samples, 3}), tensor(runtime, labels)};
}

inline TrainOptions quiet(TrainOptions options = {}) {
  options.progress = ProgressStyle::none;
  return options;
}

inline Doubles values_in(const Parameters& parameters) {
  Doubles all;
  for (const auto& [name, parameter] : parameters)
    std::ranges::copy(values_in(parameter), std::back_inserter(all));
  return all;
}

// Passes everything on, after a word with `before`.
class Watched final : public Model {
 public:
  Watched(Model& model, std::function<void(const Batch&, Pass&)> before)
      : model_(model), before_(std::move(before)) {}

  [[nodiscard]] Parameters parameters() const override { return model_.parameters(); }
  [[nodiscard]] Outputs forward(const Batch& batch, Pass& pass) const override {
    before_(batch, pass);
    return model_.forward(batch, pass);
  }
  void backward(const Outputs& outputs, double factor, Gradients& gradients) const override {
    model_.backward(outputs, factor, gradients);
  }

 private:
  Model& model_;
  std::function<void(const Batch&, Pass&)> before_;
};

// Its value is the next of a list at each evaluation.
class Scripted final : public Metric {
 public:
  explicit Scripted(Doubles values) : values_(std::move(values)) {}

  [[nodiscard]] State reset(const Runtime& /*runtime*/) const override { return {}; }
  void update(State& /*tally*/, const Shard& /*shard*/, const Outputs& /*outputs*/) const override {
  }
  void merge(State& /*tally*/, const State& /*later*/) const override {}
  [[nodiscard]] Metrics compute(const State& /*tally*/) const override {
    return {{"score", values_.at(next_++)}};
  }

 private:
  Doubles values_;
  mutable std::size_t next_ = 0;
};

struct Job {
  explicit Job(const Options& options = {}) : env(options) {}

  [[nodiscard]] Doubles weights() const { return values_in(model.parameters()); }
  [[nodiscard]] DataLoader batches(std::int64_t batch) const { return {data, {.batch = batch}}; }

  Env env;
  const Communicator world = join(env);
  const TensorDataset data = signs(env);
  Classifier model{Sequential(Linear(env, "fc", 3, 2))};
  Sgd sgd{{.rate = 0.5, .momentum = 0.5}};
};

}  // namespace lockstep::test
