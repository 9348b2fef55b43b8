// The class Tensor, and the calls that make one.
#include "tensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include <lockstep/creation.hpp>
#include <lockstep/safetensors.hpp>

#include "environment.hpp"
#include "errors.hpp"

namespace lockstep::python {
namespace {

std::vector<std::int64_t> sizes_in(const nb::args& given) {
  const bool is_packed = given.size() == 1 && PySequence_Check(given[0].ptr()) != 0;
  std::vector<std::int64_t> sizes;
  for (const nb::handle size : is_packed ? given[0] : nb::handle(given)) {
    if (PyIndex_Check(size.ptr()) == 0)
      throw nb::type_error(fmt::format("a size must be an int, not {}", kind_of(size)).c_str());
    sizes.push_back(PyNumber_AsSsize_t(size.ptr(), PyExc_OverflowError));
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
  }
  return sizes;
}

// One size may be -1, for whatever is left.
Tensor reshaped(const Tensor& x, const nb::args& given) {
  std::vector<std::int64_t> sizes = sizes_in(given);
  if (const auto open = std::ranges::find(sizes, -1); open != sizes.end()) {
    *open = 1;
    *open = x.elements() / std::max<std::int64_t>(Shape(sizes).elements(), 1);
  }
  return x.reshape(Shape(sizes));
}

std::int64_t rows_of(const Tensor& x) {
  if (x.shape().axes() > 0) return x.shape()[0];
  throw nb::type_error(fmt::format("{} is a single value, with no rows", describe(x)).c_str());
}

Tensor row(const Tensor& x, std::int64_t index) {
  const std::int64_t rows = rows_of(x);
  if (index < -rows || index >= rows)
    throw nb::index_error(fmt::format("{} has no row {}", describe(x), index).c_str());
  return x[index < 0 ? index + rows : index];
}

Tensor rows(const Tensor& x, const nb::slice& range) {
  const auto [begin, end, step, count] = range.compute(rows_of(x));
  if (step != 1) refuse("a slice of a tensor cannot have a step. Use gather_rows.");
  return x.slice(begin, begin + static_cast<std::int64_t>(count));
}

using Value = std::variant<Tensor, std::int64_t, double>;

void assign_to(const Tensor& part, const Value& given) {
  const Unlocked guard;
  std::visit(
      [&]<class T>(const T& value) {
        if constexpr (!std::is_same_v<T, Tensor>) {
          fill(part, value);
        } else if (value.buffer() != part.buffer()) {  // It is the same after `x[0] += 1`.
          copy(value, into(part));
        }
      },
      given);
}

// `x == 0` would else be false for any x.
nb::object refuse_comparison(const Tensor& /*x*/, nb::handle other) {
  if (!nb::isinstance<nb::int_>(other) && !nb::isinstance<nb::float_>(other))
    return nb::not_implemented();
  throw nb::type_error("a tensor cannot be compared. Compare its item() or its numpy().");
}

nb::object item(const Tensor& x) {
  if (x.elements() != 1)
    refuse(fmt::format("item: {} does not have exactly one element", describe(x)));
  return listed(x.reshape({}));
}

template <Tensor (*make)(const Runtime&, const Shape&, Type)>
void add_maker(nb::module_& module, const char* name, const char* doc) {
  module.def(
      name,
      [](const nb::args& sizes, Type type) {
        return unlocked([shape = shape_of(sizes), type] { return make(runtime(), shape, type); });
      },
      "shape"_a, "dtype"_a = Type::f32, doc,
      nb::sig(signature_of(name, "dtype: Type = ...").c_str()));
}

}  // namespace

Shape shape_of(const nb::args& sizes) { return Shape(sizes_in(sizes)); }

void bind_tensors(nb::module_& module) {
  nb::enum_<Type>(module, "Type", "The type of a tensor's elements.")
      .value("f32", Type::f32)
      .value("f64", Type::f64)
      .value("f16", Type::f16)
      .value("bf16", Type::bf16)
      .value("i32", Type::i32)
      .value("i64", Type::i64)
      .value("u8", Type::u8);

  nb::class_<Tensor> tensors(
      module, "Tensor",
      "A dense, row-major array on the Env's device. Slices and reshapes share its elements.");
  tensors
      .def_prop_ro("shape",
                   [](const Tensor& x) {
                     const auto sizes = x.shape().sizes();
                     return nb::typed<nb::tuple, int, nb::ellipsis>(
                         nb::tuple(nb::cast(std::vector(sizes.begin(), sizes.end()))));
                   })
      .def_prop_ro("dtype", &Tensor::type)
      .def_prop_ro("size", &Tensor::elements, "The number of elements.")
      .def("reshape", reshaped, "shape"_a, "One size may be -1.",
           nb::sig("def reshape(self, *shape: int | Sequence[int]) -> Tensor"))
      .def(
          "__iter__",
          [](nb::handle self) {
            static_cast<void>(nb::len(self));
            return nb::steal(PySeqIter_New(self.ptr()));
          },
          nb::sig("def __iter__(self) -> Iterator[Tensor]"))
      .def("__len__", rows_of)
      .def("__getitem__", row)
      .def("__getitem__", rows)
      .def("__setitem__", [](const Tensor& x, std::int64_t index,
                             const Value& value) { assign_to(row(x, index), value); })
      .def("__setitem__", [](const Tensor& x, const nb::slice& range,
                             const Value& value) { assign_to(rows(x, range), value); })
      .def("__eq__", refuse_comparison, nb::is_operator(),
           nb::sig("def __eq__(self, other: object, /) -> bool"), "other"_a.none())
      .def("__ne__", refuse_comparison, nb::is_operator(),
           nb::sig("def __ne__(self, other: object, /) -> bool"), "other"_a.none())
      .def("wait", &Tensor::wait, Unlock(),
           "Waits for the instructions that write it, and raises their failure.")
      .def("item", item, nb::sig("def item(self) -> int | float"), "The only element.")
      .def("tolist", listed, nb::sig("def tolist(self) -> Any"))
      .def("__float__", [](const Tensor& x) { return nb::float_(item(x)); })
      .def("__int__", [](const Tensor& x) { return nb::int_(item(x)); })
      .def("__bool__", [](const Tensor& x) { return PyObject_IsTrue(item(x).ptr()) == 1; })
      .def("__format__",
           [](const Tensor& x, const nb::str& format) {
             if (nb::len(format) == 0) return nb::cast<nb::str>(nb::cast(printed(x)));
             return nb::cast<nb::str>(item(x).attr("__format__")(format));
           })
      .def("__repr__", printed);
  add_operators(tensors);
  add_array_protocols(tensors);

  add_maker<empty>(module, "empty", "Its elements are unspecified.");
  add_maker<zeros>(module, "zeros", "Zeros, by default of f32.");
  add_maker<ones>(module, "ones", "Ones, by default of f32.");

  module.def("save_safetensors", save_safetensors, "path"_a, "tensors"_a, Unlock(),
             "The file appears whole or not at all. Only one rank should call this.");
  module.def(
      "load_safetensors",
      [](const std::filesystem::path& path) { return load_safetensors(runtime(), path); }, "path"_a,
      Unlock());
}

}  // namespace lockstep::python
