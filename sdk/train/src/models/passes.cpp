#include "models/passes.hpp"

#include <array>
#include <cmath>

#include "checks.hpp"

namespace lockstep::detail {

RandomStream stream_of(const Runtime& runtime, Mode mode) {
  constexpr std::array kNames{"train", "validate", "test", "predict"};
  return {runtime.settings().seed, kNames.at(static_cast<std::size_t>(mode))};
}

RandomStream stream_of(const Shard& shard, Mode mode, std::int64_t batch) {
  return stream_of(shard.samples.runtime(), mode)
      .derive("batch", batch)
      .derive("shard", shard.number);
}

void require_declared(const SamplerBase& sampler, std::string_view job) {
  if (sampler.sampling() != Sampling::undeclared) return;
  throw Error(ErrorCode::invalid_setting,
              fmt::format("a job {} cannot use a custom sampler that may not repeat its order. "
                          "Make the order follow from the "
                          "EpochInfo and from what save() gives, and override sampling() to return "
                          "Sampling::repeatable. "
                          "If it handles ranks and resuming itself, return Sampling::per_rank.",
                          job));
}

void check_precision(Type precision) {
  if (precision == Type::f32 || precision == Type::f16 || precision == Type::bf16) return;
  throw Error(ErrorCode::invalid_setting,
              fmt::format("precision is {}, but must be f32, f16 or bf16", to_string(precision)));
}

void check_losses(const Outputs& outputs, const Shard& shard, bool are_required) {
  if (!outputs.losses && !are_required) return;
  const std::int64_t rows = std::ssize(shard.samples.indices);
  const Shape& shape = outputs.losses.shape();
  if (!outputs.losses || outputs.losses.type() != Type::f32 ||
      (shape != Shape{rows} && (shape.axes() > 0 || !outputs.weight)))
    refuse("forward", "the model gave {} as the losses of {} samples, and not f32[{}]",
           describe(outputs.losses), rows, rows);
  if (outputs.weight && (!std::isfinite(*outputs.weight) || *outputs.weight < 0))
    refuse("forward", "the loss has the weight {}, but that must be finite and at least 0",
           *outputs.weight);
}

Outputs forward(const Model& model, const Shard& shard, Mode mode, std::int64_t batch,
                Type precision) {
  const std::int64_t rows = std::ssize(shard.samples.indices);
  Pass pass{mode, stream_of(shard, mode, batch), precision, shard.number, rows};
  Outputs outputs = model.forward(shard.batch, pass);
  check_losses(outputs, shard, false);
  const Shape& predicted = outputs.predictions.shape();
  if (mode == Mode::predict && (predicted.axes() == 0 || predicted[0] != rows))
    refuse("forward",
           "the model gave {} as the predictions for {} samples, and not one row for each",
           describe(outputs.predictions), rows);
  return outputs;
}

}  // namespace lockstep::detail
