#include "sharding.hpp"

#include <algorithm>
#include <numeric>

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
                                         Mode mode, std::int64_t batch_number) {
  const Range samples = part_of(indices.elements(), shards, shard);
  if (samples.size() == 0) return std::nullopt;
  const RandomStream of_batch(indices.runtime().settings().seed,
                              mode == Mode::train ? "train" : "validate", batch_number);
  Pass pass{mode, of_batch.derive("shard", shard)};
  const Batch batch = data.fetch(indices.slice(samples.begin, samples.end));
  ShardResult result{batch.targets, model.forward(batch, pass)};
  const Tensor& losses = result.outputs.losses;
  if (losses.shape() != Shape{samples.size()} || losses.type() != Type::f32) {
    refuse("forward", "the model gave {} as the losses of {} samples, and not f32[{}]",
           describe(losses), samples.size(), samples.size());
  }
  return result;
}

}  // namespace lockstep::detail
