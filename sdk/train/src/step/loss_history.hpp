// Finds the first step and shard whose loss was not finite, with no wait until it is asked.
#pragma once

#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/detail/resuming.hpp>

namespace lockstep::detail {

// Each step submits the same instructions on the same memory, so it can be part of a graph.
class LossHistory {
 public:
  LossHistory(const Runtime& runtime, int shards)
      : losses_(zeros(runtime, {shards})),
        marks_(ones(runtime, {shards})),
        flags_(empty(runtime, {shards}, Type::u8)),
        increments_(empty(runtime, {shards}, Type::f64)),
        finite_steps_(zeros(runtime, {shards}, Type::f64)) {}

  // These shards have equally many of the losses.
  void note(Range shards, const Tensor& losses) const {
    sum(losses.reshape({shards.size(), losses.elements() / shards.size()}), 1,
        into(losses_.slice(shards.begin, shards.end)));
  }

  // Zero times an infinity is a NaN, which stays in the mark, and is cast to 0.
  void end_step(std::int64_t step) {
    if (steps_++ == 0) first_step_ = step;
    add(marks_, scale(losses_, 0, into(losses_)), into(marks_));
    cast(cast(marks_, Type::u8, into(flags_)), Type::f64, into(increments_));
    add(finite_steps_, increments_, into(finite_steps_));
  }

  [[nodiscard]] std::optional<StepAndShard> first_not_finite() const {
    const auto counts = finite_steps_.to_vector<double>();
    const auto least = std::ranges::min_element(counts);
    const auto steps = static_cast<std::int64_t>(*least);
    if (steps == steps_) return std::nullopt;
    return StepAndShard(first_step_ + steps, least - counts.begin());
  }

 private:
  const Tensor losses_;  // Each has an element for each shard.
  const Tensor marks_;   // 1, until a loss is not finite.
  const Tensor flags_;
  const Tensor increments_;
  const Tensor finite_steps_;
  std::int64_t first_step_ = 0;
  std::int64_t steps_ = 0;
};

}  // namespace lockstep::detail
