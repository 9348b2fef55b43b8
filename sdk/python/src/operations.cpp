// The operations on tensors, as functions and as operators.
#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/learning.hpp>

#include "tensors.hpp"

namespace lockstep::python {
namespace {

using Binary = Tensor (*)(const Tensor&, const Tensor&, Into);
using WholeReduction = Tensor (*)(const Tensor&, Into);
using AxisReduction = Tensor (*)(const Tensor&, int, Into);

Tensor full_like(const Tensor& x, double value) {
  Tensor y = empty(x.runtime(), x.shape(), x.type());
  fill(y, value);
  return y;
}

Tensor with_number(Binary operation, const Tensor& x, double number, Into y = {}) {
  return operation == multiply ? scale(x, number, y) : operation(x, full_like(x, number), y);
}

void add_operator(nb::class_<Tensor>& tensors, const std::string& name, Binary operation) {
  const auto define = [&](const char* prefix, const auto& function, auto... policy) {
    tensors.def((prefix + name + "__").c_str(), function, nb::is_operator(), Unlock(), policy...);
  };
  define("__", [=](const Tensor& a, const Tensor& b) { return operation(a, b, {}); });
  define("__", [=](const Tensor& a, double b) { return with_number(operation, a, b); });
  define("__r", [=](const Tensor& b, double a) { return operation(full_like(b, a), b, {}); });
  define(
      "__i",
      [=](const Tensor& a, const Tensor& b) {
        operation(a, b, into(a));
        return &a;
      },
      nb::rv_policy::none);
  define(
      "__i",
      [=](const Tensor& a, double b) {
        with_number(operation, a, b, into(a));
        return &a;
      },
      nb::rv_policy::none);
}

// The last parameter of the function is `out`.
template <class Function, class... Extra>
void add_function(nb::module_& module, const char* name, const char* doc, const Function& function,
                  const Extra&... parameters) {
  module.def(name, function, parameters..., nb::kw_only(), "out"_a = nb::none(), Unlock(), doc);
}

void add_binary(nb::module_& module, const char* name, const char* doc, Binary operation,
                const char* first = "a", const char* second = "b") {
  add_function(
      module, name, doc,
      [=](const Tensor& a, const Tensor& b, const Tensor* out) { return operation(a, b, {out}); },
      nb::arg(first), nb::arg(second));
}

void add_reduction(nb::module_& module, const char* name, const char* doc, WholeReduction whole,
                   AxisReduction along) {
  add_function(
      module, name, doc,
      [=](const Tensor& x, std::optional<int> axis, const Tensor* out) {
        return axis ? along(x, *axis, {out}) : whole(x, {out});
      },
      "x"_a, "axis"_a = nb::none());
}

}  // namespace

void add_operators(nb::class_<Tensor>& tensors) {
  add_operator(tensors, "add", add);
  add_operator(tensors, "sub", subtract);
  add_operator(tensors, "mul", multiply);
  add_operator(tensors, "truediv", divide);
  tensors.def("__neg__", [](const Tensor& x) { return scale(x, -1); }, Unlock());
  tensors.def(
      "__matmul__", [](const Tensor& a, const Tensor& b) { return matmul(a, b); },
      nb::is_operator(), Unlock());
}

void bind_operations(nb::module_& module) {
  constexpr const char* kElementwise = "Element by element, for one shape and type.";
  add_binary(module, "add", kElementwise, add);
  add_binary(module, "subtract", kElementwise, subtract);
  add_binary(module, "multiply", kElementwise, multiply);
  add_binary(module, "divide", kElementwise, divide);
  add_binary(module, "add_bias", "Adds the bias along the last axis.", add_bias, "x", "bias");
  add_binary(module, "relu_backward", "`y` is what relu gave.", relu_backward, "dy", "y");
  add_binary(module, "gather_rows", "Row i is `table[indices[i]]`. The indices are i64.",
             gather_rows, "table", "indices");
  add_binary(module, "softmax_cross_entropy", "The loss of each row, for i64 labels.",
             softmax_cross_entropy, "logits", "labels");
  add_reduction(module, "sum", "Of all elements, or along an axis.", sum, sum);
  add_reduction(module, "max", "A NaN counts as the greatest.", max, max);
  add_reduction(module, "argmax", "The first place of the greatest, as i64.", argmax, argmax);

  add_function(
      module, "matmul", "Of two matrices of f32, f16 or bf16. The result is f32.",
      [](const Tensor& a, const Tensor& b, bool of_a, bool of_b, const Tensor* out) {
        return matmul(a, b, static_cast<Transpose>((of_a ? 1 : 0) + (of_b ? 2 : 0)), {out});
      },
      "a"_a, "b"_a, "transpose_a"_a = false, "transpose_b"_a = false);
  add_function(
      module, "scale", "Multiplies by a number.",
      [](const Tensor& x, double factor, const Tensor* out) { return scale(x, factor, {out}); },
      "x"_a, "factor"_a);
  add_function(
      module, "clamp", "A NaN stays one.",
      [](const Tensor& x, double low, double high, const Tensor* out) {
        return clamp(x, low, high, {out});
      },
      "x"_a, "low"_a, "high"_a);
  add_function(
      module, "relu", "The greater of each element and 0.",
      [](const Tensor& x, const Tensor* out) { return relu(x, {out}); }, "x"_a);
  add_function(
      module, "copy", "A tensor with elements of its own.",
      [](const Tensor& x, const Tensor* out) { return copy(x, {out}); }, "x"_a);
  add_function(
      module, "cast", "To an integer type, a value is cut towards zero and saturates.",
      [](const Tensor& x, Type type, const Tensor* out) { return cast(x, type, {out}); }, "x"_a,
      "dtype"_a);
  add_function(
      module, "softmax_cross_entropy_backward", "The gradient of `factor` times the losses' sum.",
      [](const Tensor& logits, const Tensor& labels, double factor, const Tensor* out) {
        return softmax_cross_entropy_backward(logits, labels, factor, {out});
      },
      "logits"_a, "labels"_a, "factor"_a);
  module.def(
      "fill",
      [](const Tensor& y, std::variant<std::int64_t, double> value) {
        std::visit([&](auto number) { fill(y, number); }, value);
      },
      "y"_a, "value"_a, Unlock(), "Sets every element.");
}

}  // namespace lockstep::python
