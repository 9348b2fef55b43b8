// What training and evaluation share: how a shard reaches a model.
#pragma once

#include <lockstep/data_loader.hpp>

namespace lockstep::detail {

// The root of a mode's random streams.
[[nodiscard]] RandomStream stream_of(const Runtime& runtime, Mode mode);

// One shard's. `batch` is its number since the start of training, or of this evaluation.
[[nodiscard]] RandomStream stream_of(const Shard& shard, Mode mode, std::int64_t batch);

// Throws, with the remedy, unless the sampler has declared what `job` needs.
void require_declared(const SamplerBase& sampler, std::string_view job);

void check_precision(Type precision);

void check_losses(const Outputs& outputs, const Shard& shard, bool are_required);

[[nodiscard]] Outputs forward(const Model& model, const Shard& shard, Mode mode, std::int64_t batch,
                              Type precision);

}  // namespace lockstep::detail
