// The CPU's operations, one list for each file and instruction set.
#pragma once

#include <cstdint>
#include <span>

#include <lockstep/plugin/operation.hpp>
#include <lockstep/plugin/types.hpp>

#include "device.hpp"

namespace lockstep::cpu {

using plugin::kF32;
using plugin::kFloats;
using plugin::operation;
using plugin::OperationList;
using plugin::visit_float;
using std::int64_t;

[[nodiscard]] OperationList elementwise_operations(Isa isa);
[[nodiscard]] OperationList loss_operations(Isa isa);
[[nodiscard]] OperationList matmul_operations(Isa isa);
[[nodiscard]] OperationList movement_operations(Isa isa);
[[nodiscard]] OperationList optimizer_operations(Isa isa);
[[nodiscard]] OperationList random_operations(Isa isa);
[[nodiscard]] OperationList reduction_operations(Isa isa);

// The plugin's table. Each entry runs the version that its stream's device has chosen.
[[nodiscard]] const lks_operations& operations();

}  // namespace lockstep::cpu
