#include <algorithm>
#include <cmath>

#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/gradient_scaler.hpp>

#include "checks.hpp"

namespace lockstep {
namespace {

// Both it and its inverse stay far within f32, however long a run of either kind lasts.
constexpr double kLeast = 0x1p-64;
constexpr double kMost = 0x1p64;

}  // namespace

GradientScaler::GradientScaler(const ScalerOptions& options)
    : options_(options), scale_(options.enabled ? options.initial : 1) {
  detail::check_range("GradientScaler", "initial", options.initial, kLeast, kMost);
  detail::check_range("GradientScaler", "growth", options.growth, 1, kMost);
  detail::check_range("GradientScaler", "backoff", options.backoff, kLeast, 1);
  detail::check_range("GradientScaler", "interval", static_cast<double>(options.interval), 1,
                      kMost);
}

bool GradientScaler::unscale(const Parameters& gradients) const {
  if (!options_.enabled || gradients.empty()) return true;
  Tensor total;  // An infinity or a NaN anywhere reaches it.
  for (const auto& [name, gradient] : gradients) {
    const Tensor own = cast(sum(lockstep::scale(gradient, 1 / scale_, into(gradient))), Type::f64);
    total = total ? add(total, own) : own;
  }
  return std::isfinite(total.item<double>());
}

void GradientScaler::update(bool was_finite) {
  if (!options_.enabled || (was_finite && ++good_steps_ < options_.interval)) return;
  scale_ = std::clamp(scale_ * (was_finite ? options_.growth : options_.backoff), kLeast, kMost);
  good_steps_ = 0;
}

State GradientScaler::save() const {
  return {{"enabled", options_.enabled}, {"scale", scale_}, {"good_steps", good_steps_}};
}

void GradientScaler::load(const State& saved) {
  if (!options_.enabled || !saved.at("enabled").as<bool>()) return;
  scale_ = saved.at("scale").as<double>();
  good_steps_ = saved.at("good_steps").as<std::int64_t>();
}

}  // namespace lockstep
