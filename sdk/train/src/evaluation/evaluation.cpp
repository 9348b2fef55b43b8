#include <algorithm>

#include <lockstep/creation.hpp>
#include <lockstep/detail/sharing.hpp>
#include <lockstep/detail/transaction.hpp>
#include <lockstep/evaluation.hpp>

#include "checks.hpp"
#include "evaluation/means.hpp"
#include "models/passes.hpp"

namespace lockstep {
namespace {

// Puts each rank's list of {indices, rows} together.
Tensor in_order(const Runtime& runtime, const std::vector<State>& ranks) {
  std::vector<std::byte> bytes;
  std::vector<std::pair<std::int64_t, std::size_t>> places;  // Each sample's index, and its row.
  Tensor first;
  for (const State& rank : ranks) {
    for (const State& piece : rank.at("predictions").as<State::List>()) {
      const auto& rows = piece.at("rows").as<Tensor>();
      if (!first) first = rows;
      detail::check_alike("the predictions of two samples", first[0], rows[0]);
      bytes.resize(bytes.size() + rows.buffer().size());
      runtime.read(std::span(bytes).last(rows.buffer().size()), rows.buffer());
      for (const std::int64_t index : piece.at("indices").as<Tensor>().to_vector<std::int64_t>())
        places.emplace_back(index, places.size());
    }
  }
  if (!first) return {};
  std::ranges::sort(places);
  std::vector<std::int64_t> order(places.size());
  std::ranges::transform(places, order.begin(), [](const auto& place) { return place.second; });
  return gather_rows(
      detail::upload(runtime, bytes, first.shape().without(0).prepend(std::ssize(order)),
                     first.type()),
      tensor(runtime, order));
}

// Merges the tallies of one metric over all shards.
Metrics computed(const Metric& metric, const Runtime& runtime, const std::vector<State>& ranks,
                 std::size_t place) {
  State total = metric.reset(runtime);
  for (const State& rank : ranks) {
    for (const State& tally : rank.at("tallies").as<State::List>()[place].as<State::List>())
      metric.merge(total, tally);
  }
  return metric.compute(total);
}

Evaluation evaluate_once(const Communicator& world, const Model& model, const Evaluator& evaluator,
                         const EvaluationOptions& options) {
  const Runtime& runtime = world.runtime();
  detail::check_precision(options.precision);
  if (evaluator.mode == Mode::train)
    detail::refuse("evaluate", "the mode must be validate, test or predict");
  auto metrics = evaluator.metrics;
  if (metrics.empty()) metrics.push_back(detail::accuracy_if_any());
  metrics.push_back(detail::loss_metric());

  const Range held = world.shards_held(options.shards);
  std::vector<State::List> tallies(metrics.size());  // By metric, and then by shard.
  for (std::size_t i = 0; i < metrics.size(); ++i) {
    if (!metrics[i]) detail::refuse("evaluate", "a metric is null");
    for (std::int64_t shard = held.begin; shard < held.end; ++shard)
      tallies[i].push_back(metrics[i]->reset(runtime));
  }

  Evaluation result;
  State::List predictions;
  Epoch epoch(
      world, evaluator.data,
      {.shards = options.shards, .mode = evaluator.mode, .max_batches = options.max_batches});
  for (std::int64_t number = 0; const auto batch = epoch.next(); ++number) {
    result.samples += batch->size;
    for (const Shard& shard : batch->shards) {
      const Outputs outputs =
          detail::forward(model, shard, evaluator.mode, number, options.precision);
      for (std::size_t i = 0; i < metrics.size(); ++i)
        metrics[i]->update(tallies[i][shard.number - held.begin], shard, outputs);
      if (evaluator.mode == Mode::predict)
        predictions.push_back(
            {{"indices", shard.samples.on_device}, {"rows", outputs.predictions}});
    }
  }

  const auto ranks = detail::gather_states(
      world,
      {{"tallies", State::List(tallies.begin(), tallies.end())}, {"predictions", predictions}});
  for (std::size_t i = 0; i < metrics.size(); ++i) {
    for (const auto& [name, value] : computed(*metrics[i], runtime, ranks, i)) {
      if (!result.metrics
               .emplace(evaluator.name.empty() ? name : fmt::format("{}/{}", evaluator.name, name),
                        value)
               .second)
        detail::refuse("evaluate", "two metrics are named \"{}\"", name);
    }
  }
  result.predictions = in_order(runtime, ranks);
  return result;
}

}  // namespace

Evaluation evaluate(const Communicator& world, const Model& model, const Evaluator& evaluator,
                    const EvaluationOptions& options) {
  if (!detail::heals(world)) return evaluate_once(world, model, evaluator, options);
  const auto sampler = evaluator.data.batch_sampler(evaluator.mode);
  const State before = sampler->save().to(world.runtime());
  Evaluation result;
  bool is_repeated = false;
  transaction(world, [&] {
    if (std::exchange(is_repeated, true)) sampler->load(before.to(world.runtime()));
    result = evaluate_once(world, model, evaluator, options);
  });
  return result;
}

}  // namespace lockstep
