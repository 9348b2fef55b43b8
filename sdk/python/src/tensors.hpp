// What the parts of the module share of tensors.
#pragma once

#include <fmt/format.h>

#include <string>

#include <lockstep/tensor.hpp>

#include "module.hpp"

namespace lockstep::python {

// Sizes, given one by one or as one sequence.
[[nodiscard]] Shape shape_of(const nb::args& sizes);

// Of a function that takes those, and then `more`.
[[nodiscard]] inline std::string signature_of(std::string_view name, std::string_view more) {
  return fmt::format("def {}(*shape: int | Sequence[int], {}) -> Tensor", name, more);
}

// These wait for the tensor. Half precision is widened.
[[nodiscard]] std::string printed(const Tensor& tensor);
[[nodiscard]] nb::object listed(const Tensor& tensor);

void add_operators(nb::class_<Tensor>& tensors);
void add_array_protocols(nb::class_<Tensor>& tensors);

}  // namespace lockstep::python
