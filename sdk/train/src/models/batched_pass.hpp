// Takes the rows of several shards through a Classifier at once.
//
// Under the one arithmetic, a row of a product does not depend on the other rows. So only the sums
// over samples and dropout's draws need to know the shards, and the bits are those of one shard
// after another.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <lockstep/data_loader.hpp>
#include <lockstep/layers.hpp>

namespace lockstep::detail {

class BatchedPass {
 public:
  // What a parameter's gradient is the sum of, with one row for each sample. A bias has no x.
  struct Factors {
    Tensor dy;
    Tensor x;
  };

  struct Result {
    Tensor losses;
    std::map<std::string_view, Factors> factors;  // By parameter.
  };

  // Nothing unless the model is made of Lockstep's own layers alone, each used once. It must
  // outlive the result.
  [[nodiscard]] static std::optional<BatchedPass> of(const Model& model);

  // Whether the shards follow each other, and hold what the model takes.
  [[nodiscard]] bool takes(std::span<const Shard> shards) const;

  // How many of them, from the first, to take at once. Shards also serve to save memory.
  [[nodiscard]] std::size_t most_at_once(std::span<const Shard> shards) const;

  // Forward and backward, for `factor` times the sum of the losses.
  [[nodiscard]] Result run(std::span<const Shard> shards, std::int64_t step, double factor) const;

 private:
  [[nodiscard]] bool add_layers(const Sequential& network);

  std::vector<const Layer*> layers_;  // With no Sequential, and no Dropout that does nothing.
  std::int64_t inputs_ = 0;           // Of the first Linear.
  std::int64_t outputs_ = 0;          // Of the last.
  std::int64_t row_elements_ = 0;     // Of one sample's activations.
};

// The sum over `shards` shards of equal size, which lie one after another along the first axis of
// x.
void sum_by_shard(const Tensor& x, std::int64_t shards, const Tensor& total);

}  // namespace lockstep::detail
