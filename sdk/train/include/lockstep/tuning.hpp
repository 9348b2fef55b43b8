// Callbacks that shape the optimisers' steps.
//
// Thread safety: each callback serves one trainer, which calls it on its own caller's thread.
#pragma once

#include <lockstep/callback.hpp>

namespace lockstep {

// What the rate is multiplied by, from how far training is beyond its warm-up: 0 at first, and 1
// after the last planned step.
using Decay = std::function<double(double progress)>;

[[nodiscard]] Decay linear_decay(double last = 0);
[[nodiscard]] Decay cosine_decay(double last = 0);

// Before each step, sets each optimiser's rate to its first one times a factor. That rises evenly
// to 1 over the warm-up, and then follows `decay`, or stays.
[[nodiscard]] std::shared_ptr<Callback> rate_schedule(std::int64_t warmup_steps, Decay decay = {});

// Limits each gradient's elements to this size.
[[nodiscard]] std::shared_ptr<Callback> clip_by_value(double limit);

// Scales all gradients down if their joint Euclidean norm is above the limit. It waits for them.
[[nodiscard]] std::shared_ptr<Callback> clip_by_norm(double limit);

}  // namespace lockstep
