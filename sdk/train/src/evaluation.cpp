#include <lockstep/creation.hpp>
#include <lockstep/evaluation.hpp>

#include "checks.hpp"
#include "sharding.hpp"

namespace lockstep {
namespace {

// The places in a shard's f64 tally.
enum Count : std::uint8_t { kSamples, kLoss, kPredicted, kCorrect, kCounts };

void add_to_tally(const Tensor& tally, const detail::ShardResult& shard) {
  const Runtime& runtime = tally.runtime();
  runtime.submit("add up losses", updates<double>(tally), reads(shard.outputs.losses),
                 [](auto counts, auto losses) {
                   counts[kSamples] += static_cast<double>(losses.size());
                   for (const float loss : losses) counts[kLoss] += loss;
                 });
  const Tensor& predictions = shard.outputs.predictions;
  if (!predictions) return;
  detail::check_alike("evaluate: predictions and targets", predictions, shard.targets);
  runtime.submit("count correct predictions", updates<double>(tally),
                 reads<std::int64_t>(predictions), reads<std::int64_t>(shard.targets),
                 [](auto counts, auto predicted, auto targets) {
                   counts[kPredicted] += static_cast<double>(predicted.size());
                   for (std::size_t i = 0; i < predicted.size(); ++i)
                     counts[kCorrect] += predicted[i] == targets[i] ? 1 : 0;
                 });
}

}  // namespace

Evaluation evaluate(const Communicator& world, const Model& model, const Dataset& data,
                    const Batching& batching) {
  const Runtime& runtime = world.runtime();
  detail::check_agreement(world, {{"batch", batching.batch},
                                  {"shards", batching.shards},
                                  {"the number of samples to evaluate", data.size()}});
  detail::check_batching(world, batching);
  if (data.size() < 1) detail::refuse("evaluate", "the dataset is empty");

  const Range held = world.shards_held(batching.shards);
  std::vector<Tensor> tallies(held.size());
  for (Tensor& tally : tallies) tally = zeros(runtime, {kCounts}, Type::f64);
  const Tensor order = tensor(runtime, detail::sequence(data.size()));
  for (std::int64_t batch = 0; batch < detail::batches_in(data.size(), batching); ++batch) {
    const Tensor indices = detail::batch_of(order, batching, batch);
    for (std::int64_t shard = held.begin; shard < held.end; ++shard) {
      const auto result = detail::forward_shard(model, data, indices, batching.shards, shard,
                                                Mode::validate, 0, batch);
      if (result) add_to_tally(tallies[shard - held.begin], *result);
    }
  }
  const auto counts = world.shard_sum(tallies, batching.shards).to_vector<double>();
  return {
      static_cast<std::int64_t>(counts[kSamples]), counts[kLoss] / counts[kSamples],
      counts[kPredicted] > 0 ? std::optional(counts[kCorrect] / counts[kPredicted]) : std::nullopt};
}

}  // namespace lockstep
