// What training and evaluation share: how samples reach a model, shard by shard.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include <lockstep/evaluation.hpp>

namespace lockstep::detail {

// Throws if the numbers make no sense, or leave a rank without a shard.
void check_batching(const Communicator& world, const Batching& batching);

// Throws on every rank, naming the setting, unless all give the same values.
void check_agreement(const Communicator& world,
                     std::initializer_list<std::pair<std::string_view, std::uint64_t>> settings);

// Throws on every rank, naming a parameter, if the ranks' copies of it have drifted apart.
void check_same_parameters(const Communicator& world, const Parameters& parameters);

// The numbers from 0 up to `count`.
[[nodiscard]] std::vector<std::int64_t> sequence(std::int64_t count);

[[nodiscard]] inline std::int64_t batches_in(std::int64_t samples, const Batching& batching) {
  return samples / batching.batch + (samples % batching.batch != 0 ? 1 : 0);
}

// The indices of one batch, out of those of a whole pass over the data. The last may be short.
[[nodiscard]] Tensor batch_of(const Tensor& order, const Batching& batching, std::int64_t batch);

struct ShardResult {
  Tensor targets;
  Outputs outputs;
};

// Takes one shard of a batch through the model. Nothing, if the shard is empty.
[[nodiscard]] std::optional<ShardResult> forward_shard(const Model& model, const Dataset& data,
                                                       const Tensor& indices, int shards,
                                                       std::int64_t shard, Mode mode,
                                                       std::int64_t epoch,
                                                       std::int64_t batch_number);

}  // namespace lockstep::detail
