#include "sharding.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>

#include "checks.hpp"

namespace lockstep::detail {

void check_batching(const Communicator& world, const Batching& batching) {
  if (batching.batch < 1)
    throw Error(ErrorCode::invalid_setting,
                fmt::format("batch is {}, but must be at least 1", batching.batch));
  static_cast<void>(world.shards_held(batching.shards));
}

void check_agreement(const Communicator& world,
                     std::initializer_list<std::pair<std::string_view, std::uint64_t>> settings) {
  std::vector<std::int64_t> own;
  for (const auto& [name, value] : settings) own.push_back(static_cast<std::int64_t>(value));
  const auto all = world.all_gather(tensor(world.runtime(), own)).to_vector<std::int64_t>();
  for (std::size_t i = own.size(); i < all.size(); ++i) {
    const std::size_t place = i % own.size();
    if (all[i] == all[place]) continue;
    throw Error(
        ErrorCode::invalid_setting,
        fmt::format("ranks disagree on {}: rank 0 has {}, but rank {} has {}",
                    std::data(settings)[place].first, static_cast<std::uint64_t>(all[place]),
                    i / own.size(), static_cast<std::uint64_t>(all[i])));
  }
}

void check_same_parameters(const Communicator& world, const Parameters& parameters) {
  if (world.size() == 1) return;
  const Tensor own = empty(world.runtime(), {std::ssize(parameters)}, Type::f64);
  for (std::int64_t place = 0; const auto& [name, parameter] : parameters) {
    sum(cast(parameter, Type::f64), into(own[place++]));
  }
  const auto all = world.all_gather(own).to_vector<double>();
  for (std::size_t i = parameters.size(); i < all.size(); ++i) {
    const std::size_t place = i % parameters.size();
    if (all[i] == all[place] || (std::isnan(all[i]) && std::isnan(all[place]))) continue;
    throw Error(ErrorCode::invalid_setting,
                fmt::format("ranks 0 and {} have different values of \"{}\". Give all ranks the "
                            "same optimiser, and change parameters on all of them alike.",
                            i / parameters.size(), std::next(parameters.begin(), place)->first));
  }
}

std::vector<std::int64_t> sequence(std::int64_t count) {
  std::vector<std::int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Tensor batch_of(const Tensor& order, const Batching& batching, std::int64_t batch) {
  const std::int64_t begin = batch * batching.batch;
  return order.slice(begin, begin + std::min(batching.batch, order.elements() - begin));
}

std::optional<ShardResult> forward_shard(const Model& model, const Dataset& data,
                                         const Tensor& indices, int shards, std::int64_t shard,
                                         Mode mode, std::int64_t epoch, std::int64_t batch_number) {
  const Range samples = part_of(indices.elements(), shards, shard);
  if (samples.size() == 0) return std::nullopt;
  const RandomStream of_mode(indices.runtime().settings().seed,
                             mode == Mode::train ? "train" : "validate");
  Pass pass{mode, of_mode.derive("batch", batch_number).derive("shard", shard)};
  const Batch batch =
      data.fetch(indices.slice(samples.begin, samples.end), of_mode.derive("epoch", epoch));
  for (const Tensor& part : {batch.inputs, batch.targets}) {
    if (!part || (part.shape().axes() > 0 && part.shape()[0] == samples.size())) continue;
    refuse("fetch", "the dataset gave {} for {} samples, and not one row for each", describe(part),
           samples.size());
  }
  ShardResult result{batch.targets, model.forward(batch, pass)};
  const Tensor& losses = result.outputs.losses;
  if (losses.shape() != Shape{samples.size()} || losses.type() != Type::f32) {
    refuse("forward", "the model gave {} as the losses of {} samples, and not f32[{}]",
           describe(losses), samples.size(), samples.size());
  }
  return result;
}

}  // namespace lockstep::detail
