// The operations of operations.h, each resolved once for each Env.
#pragma once

#include <lockstep/detail/backend.hpp>
#include <lockstep/operation.hpp>
#include <lockstep/plugin/operations.h>

namespace lockstep::detail {

inline constexpr bool kInPlace = true;

struct Definition {
  const char* name;
  const char* signature;
};

// Throws if the backend has the operation with another signature.
[[nodiscard]] Operation resolve(const Runtime& runtime, const Definition& definition);

// The operation on the tensor's backend.
template <const Definition& Defined>
const Operation& standard(const Tensor& tensor) {
  struct Resolved {
    explicit Resolved(const Runtime& runtime) : operation(resolve(runtime, Defined)) {}

    Operation operation;
  };
  return attachment<Resolved>(tensor.runtime()).operation;
}

}  // namespace lockstep::detail
