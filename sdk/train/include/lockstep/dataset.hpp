// Where samples come from.
#pragma once

#include <cstdint>

#include <lockstep/tensor.hpp>

namespace lockstep {

// Each has one row for each sample.
struct Batch {
  Tensor inputs;
  Tensor targets;
};

// Every rank has the whole dataset.
class Dataset {
 public:
  virtual ~Dataset() = default;

  [[nodiscard]] virtual std::int64_t size() const = 0;

  // The samples at these i64 indices. It should submit its work, and not wait for it. `epoch`
  // follows from the seed and the epoch: draw on epoch.derive(purpose, sample), and nothing else.
  [[nodiscard]] virtual Batch fetch(const Tensor& indices, const RandomStream& epoch) const = 0;
};

// Samples that lie on the device. Inputs may be stored in any type, such as u8 for pixels: a batch
// gets them as f32, times `factor`.
class TensorDataset final : public Dataset {
 public:
  TensorDataset(Tensor inputs, Tensor targets, double factor = 1);

  [[nodiscard]] std::int64_t size() const override { return inputs_.shape()[0]; }
  [[nodiscard]] Batch fetch(const Tensor& indices, const RandomStream& epoch) const override;

 private:
  Tensor inputs_;
  Tensor targets_;
  double factor_;
};

}  // namespace lockstep
