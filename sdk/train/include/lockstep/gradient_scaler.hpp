// Dynamic loss scaling, which keeps small gradients from vanishing in f16.
//
// Thread safety: as for std::vector. Threads may share const calls; a change needs the object
// alone.
#pragma once

#include <cstdint>

#include <lockstep/parameters.hpp>
#include <lockstep/state.hpp>

namespace lockstep {

struct ScalerOptions {
  bool enabled = true;
  double initial = 65536;
  double growth = 2;     // After `interval` steps in a row with no overflow.
  double backoff = 0.5;  // After an overflow.
  std::int64_t interval = 2000;
};

// Disabled, it takes the same calls and changes nothing.
class GradientScaler {
 public:
  explicit GradientScaler(const ScalerOptions& options = {});

  // What the loss is multiplied by.
  [[nodiscard]] double scale() const noexcept { return scale_; }

  // Divides the gradients by the scale, waits for them, and returns whether all are finite. Ranks
  // that give the same sums get the same answer.
  [[nodiscard]] bool unscale(const Parameters& gradients) const;

  // After each step, taken or skipped.
  void update(bool was_finite);

  [[nodiscard]] State save() const;
  void load(const State& saved);

 private:
  ScalerOptions options_;
  double scale_;
  std::int64_t good_steps_ = 0;
};

}  // namespace lockstep
