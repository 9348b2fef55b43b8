// What an evaluation measures.
//
// Thread safety: a metric is called by one thread at a time: the one that evaluates.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include <lockstep/data_loader.hpp>

namespace lockstep {

using Metrics = std::map<std::string, double>;

// Like a model, it keeps nothing itself. Each shard has a tally, and those are merged in the order
// of the shards, so that the result does not depend on the ranks.
class Metric {
 public:
  virtual ~Metric() = default;

  // The tally of no samples.
  [[nodiscard]] virtual State reset(const Runtime& runtime) const = 0;
  virtual void update(State& tally, const Shard& shard, const Outputs& outputs) const = 0;
  virtual void merge(State& tally, const State& later) const = 0;
  [[nodiscard]] virtual Metrics compute(const State& tally) const = 0;
};

// "accuracy": the share of i64 predictions that equal their targets.
[[nodiscard]] std::shared_ptr<const Metric> accuracy_metric();

enum class Better : std::uint8_t { lower, higher };

// The metric that something watches.
struct Monitor {
  std::string metric = "loss";
  Better better = Better::lower;
  double margin = 0;  // A gain of no more than this does not count.

  // The metric, negated if lower is better. Throws, with those that exist, if it does not.
  [[nodiscard]] double score(const Metrics& metrics) const;
};

}  // namespace lockstep
