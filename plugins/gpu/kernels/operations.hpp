// The GPU's operations, one list for each file.
#pragma once

#include <cstdint>
#include <span>

#include <lockstep/plugin/operation.hpp>
#include <lockstep/plugin/operations.h>
#include <lockstep/plugin/types.hpp>

#include "stream.hpp"

namespace lockstep::gpu {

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

void fill(Stream& stream, lks_type type, Pointer y, int64_t count, int64_t bits);

}  // namespace lockstep::gpu
