// The CPU's operations, one list for each file. Each list is that of the widest instruction set
// which the processor has, so no call pays for the choice.
#pragma once

#include <cstdint>
#include <span>

#include <lockstep/plugin/operation.hpp>
#include <lockstep/plugin/types.hpp>

#include "device.hpp"

namespace lockstep::cpu {

using OperationList = std::span<const lks_operation>;

[[nodiscard]] OperationList elementwise_operations();
[[nodiscard]] OperationList loss_operations();
[[nodiscard]] OperationList matmul_operations();
[[nodiscard]] OperationList movement_operations();
[[nodiscard]] OperationList optimizer_operations();
[[nodiscard]] OperationList random_operations();
[[nodiscard]] OperationList reduction_operations();

using plugin::operation;
using std::int64_t;

inline constexpr std::uint64_t kF32 = LKS_BIT(LKS_F32);
inline constexpr std::uint64_t kFloats = LKS_BIT(LKS_F32) | LKS_BIT(LKS_F64);

template <class Visitor>
void visit_float(lks_type type, const Visitor& visitor) {
  if (type == LKS_F32) {
    visitor(float{});
  } else {
    visitor(double{});
  }
}

}  // namespace lockstep::cpu
