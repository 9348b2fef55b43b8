// The metrics that every evaluation has unless it names its own.
#pragma once

#include <lockstep/metrics.hpp>

namespace lockstep::detail {

// Both give nothing for a model whose outputs do not suit them.
[[nodiscard]] std::shared_ptr<const Metric> loss_metric();
[[nodiscard]] std::shared_ptr<const Metric> accuracy_if_any();

}  // namespace lockstep::detail
