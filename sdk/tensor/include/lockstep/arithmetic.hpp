// Arithmetic on tensors. Every call checks its arguments, submits its work, and returns.
//
// Thread safety: any thread may call these, but not inside an instruction. A wrong call throws, and
// submits nothing.
#pragma once

#include <cstdint>

#include <lockstep/tensor.hpp>

namespace lockstep {

// Element by element, in f32 or f64. Both sides have one shape and type. y may be an input.
Tensor add(const Tensor& a, const Tensor& b, Into y = {});
Tensor subtract(const Tensor& a, const Tensor& b, Into y = {});
Tensor multiply(const Tensor& a, const Tensor& b, Into y = {});
Tensor divide(const Tensor& a, const Tensor& b, Into y = {});
Tensor scale(const Tensor& x, double factor, Into y = {});
Tensor clamp(const Tensor& x, double low, double high, Into y = {});  // A NaN stays one.

// Which operands are transposed first.
enum class Transpose : std::uint8_t { none, a, b, both };

// The product of two matrices of f32, f16 or bf16. It is summed and given in f32.
Tensor matmul(const Tensor& a, const Tensor& b, Transpose transpose = Transpose::none, Into y = {});

// Reductions in f32 or f64: of all elements to one value, or along an axis, which the result lacks.
// A NaN counts as the greatest value. argmax gives the first place of the greatest, as i64.
Tensor sum(const Tensor& x, Into y = {});
Tensor max(const Tensor& x, Into y = {});
Tensor argmax(const Tensor& x, Into y = {});
Tensor sum(const Tensor& x, int axis, Into y = {});
Tensor max(const Tensor& x, int axis, Into y = {});
Tensor argmax(const Tensor& x, int axis, Into y = {});

}  // namespace lockstep
