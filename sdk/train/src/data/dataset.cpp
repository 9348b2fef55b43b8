#include <utility>

#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/dataset.hpp>

#include "checks.hpp"

namespace lockstep {

TensorDataset::TensorDataset(Tensor inputs, Tensor targets, double factor)
    : inputs_(std::move(inputs)), targets_(std::move(targets)), factor_(factor) {
  if (inputs_.shape().axes() == 0 ||
      (targets_ && (targets_.shape().axes() == 0 || inputs_.shape()[0] != targets_.shape()[0]))) {
    detail::refuse("TensorDataset",
                   "the inputs {} and the targets {} must have the same number of rows",
                   describe(inputs_), describe(targets_));
  }
}

Batch TensorDataset::fetch(const Samples& samples) const {
  const Tensor& indices = samples.on_device;
  Tensor inputs = gather_rows(inputs_, indices);
  if (inputs.type() != given_as_) inputs = cast(inputs, given_as_);
  if (factor_ != 1) scale(inputs, factor_, into(inputs));
  return {inputs, targets_ ? gather_rows(targets_, indices) : Tensor()};
}

TensorDataset detail::keeping_integers(TensorDataset dataset) {
  const Type stored = dataset.inputs_.type();
  if (dataset.factor_ == 1 && (stored == Type::i32 || stored == Type::i64))
    dataset.given_as_ = stored;
  return dataset;
}

}  // namespace lockstep
