// The CPU's operations, one list for each file. Each list is that of the widest instruction set
// which the processor has, so no call pays for the choice.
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

[[nodiscard]] OperationList elementwise_operations();
[[nodiscard]] OperationList loss_operations();
[[nodiscard]] OperationList matmul_operations();
[[nodiscard]] OperationList movement_operations();
[[nodiscard]] OperationList optimizer_operations();
[[nodiscard]] OperationList random_operations();
[[nodiscard]] OperationList reduction_operations();

}  // namespace lockstep::cpu
