// Tensors as NumPy and DLPack see them.
#pragma once

#include <lockstep/tensor.hpp>

#include "interpreter.hpp"

namespace lockstep::python {

// A NumPy array of memory that `owner` keeps. With no memory, the array has its own, and `bytes` is
// set to that.
[[nodiscard]] nb::object numpy_array(const Shape& shape, Type type, std::byte*& bytes,
                                     nb::object owner = {}, bool is_writable = true);

}  // namespace lockstep::python
