#include "models/batched_pass.hpp"

#include <algorithm>
#include <bit>

#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/detail/backend.hpp>
#include <lockstep/learning.hpp>

#include "models/passes.hpp"

namespace lockstep::detail {
namespace {

constexpr std::int64_t kMostActivations = std::int64_t{4} << 20U;

std::int64_t rows_in(const Shard& shard) { return std::ssize(shard.samples.indices); }

// Calls body(shard's place, first row, end of rows).
template <class Body>
void for_rows(std::span<const Shard> shards, const Body& body) {
  for (std::int64_t place = 0, row = 0; const Shard& shard : shards) {
    body(place++, row, row + rows_in(shard));
    row += rows_in(shard);
  }
}

// It copies only what does not lie side by side already.
Tensor concatenated(std::span<const Shard> shards, Tensor Batch::* member) {
  const Tensor& first = shards.front().batch.*member;
  Buffer all = first.buffer();
  std::int64_t rows = rows_in(shards.front());
  for (const Shard& shard : shards.subspan(1)) {
    all = joined(all, (shard.batch.*member).buffer());
    rows += rows_in(shard);
  }
  const Shape shape = first.shape().without(0).prepend(rows);
  if (all) return {all, shape, first.type()};
  Tensor whole = empty(first.runtime(), shape, first.type());
  for_rows(shards, [&](std::int64_t place, std::int64_t begin, std::int64_t end) {
    copy(shards[place].batch.*member, into(whole.slice(begin, end)));
  });
  return whole;
}

}  // namespace

std::optional<BatchedPass> BatchedPass::of(const Model& model) {
  const auto* classifier = dynamic_cast<const Classifier*>(&model);
  BatchedPass pass;
  if (classifier == nullptr || !pass.add_layers(classifier->network_)) return std::nullopt;
  const auto linears = std::ranges::count_if(pass.layers_, [](const Layer* layer) {
    return dynamic_cast<const Linear*>(layer) != nullptr;
  });
  if (linears == 0 || 2 * linears != std::ssize(model.parameters())) return std::nullopt;
  return pass;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the network is nested.
bool BatchedPass::add_layers(const Sequential& network) {
  for (const auto& owner : network.layers_) {
    const Layer* layer = owner.get();
    if (const auto* nested = dynamic_cast<const Sequential*>(layer)) {
      if (!add_layers(*nested)) return false;
      continue;
    }
    if (const auto* linear = dynamic_cast<const Linear*>(layer)) {
      const Shape& shape = linear->weight_.shape();
      if (inputs_ == 0) row_elements_ = outputs_ = inputs_ = shape[1];
      if (std::exchange(outputs_, shape[0]) != shape[1]) return false;
    } else if (const auto* dropping = dynamic_cast<const Dropout*>(layer)) {
      if (dropping->probability_ == 0) continue;
    } else if (dynamic_cast<const ReLU*>(layer) == nullptr) {
      return false;
    }
    layers_.push_back(layer);
    row_elements_ += outputs_;
  }
  return true;
}

bool BatchedPass::takes(std::span<const Shard> shards) const {
  for (int number = shards.empty() ? 0 : shards.front().number; const Shard& shard : shards) {
    const auto& [inputs, targets, extra] = shard.batch;
    if (shard.number != number++ || rows_in(shard) == 0 || !inputs || !targets ||
        inputs.type() != Type::f32 || targets.type() != Type::i64 ||
        inputs.shape() != Shape{rows_in(shard), inputs_} ||
        targets.shape() != Shape{rows_in(shard)})
      return false;
  }
  return true;
}

std::size_t BatchedPass::most_at_once(std::span<const Shard> shards) const {
  const auto fitting =
      static_cast<std::size_t>(kMostActivations / row_elements_ / rows_in(shards.front()));
  return fitting >= shards.size() ? shards.size()
                                  : std::max<std::size_t>(std::bit_floor(fitting), 1);
}

BatchedPass::Result BatchedPass::run(std::span<const Shard> shards, std::int64_t step,
                                     double factor) const {
  struct Saved {
    Tensor tensor;                     // A Linear's input, or a ReLU's output.
    std::vector<RandomStream> random;  // A Dropout's, by shard.
  };
  const auto drop = [&](const Dropout& layer, const Tensor& from, std::vector<RandomStream>& random,
                        const Tensor& to) {
    for_rows(shards, [&](std::int64_t place, std::int64_t begin, std::int64_t end) {
      dropout(from.slice(begin, end), layer.probability_, random[place],
              into(to.slice(begin, end)));
    });
  };
  Tensor x = concatenated(shards, &Batch::inputs);
  const Tensor labels = concatenated(shards, &Batch::targets);
  std::vector<RandomStream> random;
  std::vector<Saved> saved(layers_.size());
  std::optional<TracedPhase> phase(std::in_place, x.runtime(), "forward");
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    if (const auto* linear = dynamic_cast<const Linear*>(layers_[i])) {
      saved[i].tensor = x;
      x = matmul(x, linear->weight_, Transpose::b);
      add_bias(x, linear->bias_, into(x));
    } else if (const auto* dropping = dynamic_cast<const Dropout*>(layers_[i])) {
      for (const Shard& shard : shards.subspan(random.size()))
        random.push_back(stream_of(shard, Mode::train, step));
      saved[i].random = random;
      const Tensor input = std::exchange(x, empty(x.runtime(), x.shape()));
      drop(*dropping, input, random, x);
    } else {
      const bool is_own = i > 0 && dynamic_cast<const Linear*>(layers_[i - 1]) != nullptr;
      saved[i].tensor = x = relu(x, is_own ? into(x) : Into());
    }
  }
  Result result{softmax_cross_entropy(x, labels), {}};

  phase.emplace(x.runtime(), "backward");
  Tensor dy = softmax_cross_entropy_backward(x, labels, factor);
  const auto first = static_cast<std::size_t>(
      std::ranges::find_if(
          layers_,
          [](const Layer* layer) { return dynamic_cast<const Linear*>(layer) != nullptr; }) -
      layers_.begin());
  for (std::size_t i = layers_.size(); i-- > first;) {
    if (const auto* linear = dynamic_cast<const Linear*>(layers_[i])) {
      result.factors[linear->weight_name_] = {dy, saved[i].tensor};
      result.factors[linear->bias_name_] = {dy, {}};
      if (i > first) dy = matmul(dy, linear->weight_);
    } else if (const auto* dropping = dynamic_cast<const Dropout*>(layers_[i])) {
      drop(*dropping, dy, saved[i].random, dy);
    } else {
      relu_backward(dy, saved[i].tensor, into(dy));
    }
  }
  return result;
}

void sum_by_shard(const Tensor& x, std::int64_t shards, const Tensor& total) {
  const std::int64_t rows = x.shape()[0] / shards;
  // A shard of 2^n rows is a subtree of the one sum over all rows.
  const bool is_one_tree = shards == 1 || std::has_single_bit(static_cast<std::uint64_t>(rows));
  sum(is_one_tree ? x : sum(x.reshape(total.shape().prepend(rows).prepend(shards)), 1), 0,
      into(total));
}

}  // namespace lockstep::detail
