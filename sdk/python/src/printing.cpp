// A tensor's values as text and as lists. Neither imports anything, so both work in a finaliser.
#include <fmt/format.h>

#include <cstring>
#include <span>
#include <vector>

#include "tensors.hpp"

namespace lockstep::python {
namespace {

// Beyond this many elements, each axis shows only its ends.
constexpr std::int64_t kMostPrinted = 1000;
constexpr std::int64_t kEnd = 3;

using Sizes = std::span<const std::int64_t>;

// A copy of the elements on the host.
class Values {
 public:
  explicit Values(const Tensor& tensor) : type_(tensor.type()), bytes_(tensor.buffer().size()) {
    unlocked([&] { tensor.runtime().read(bytes_, tensor.buffer()); });
  }

  // Calls the function with a float, a double or an std::int64_t.
  template <class Function>
  auto visit(std::int64_t index, const Function& function) const {
    return plugin::visit_type(static_cast<lks_type>(type_), [&]<class T>(T value) {
      std::memcpy(&value, bytes_.data() + index * sizeof(T), sizeof(T));
      using Wide = std::conditional_t<std::is_integral_v<T>, std::int64_t,
                                      std::conditional_t<sizeof(T) == 8, double, float>>;
      return function(convert<Wide>(value));
    });
  }

 private:
  Type type_;
  std::vector<std::byte> bytes_;
};

// NOLINTBEGIN(misc-no-recursion): once for each axis. `index` counts blocks of these sizes.

void print(std::string& text, const Values& values, Sizes sizes, std::int64_t index, int indent,
           bool is_cut) {
  if (sizes.empty()) {
    text += values.visit(index, [](auto value) { return fmt::format("{}", value); });
    return;
  }
  const std::string gap = sizes.size() == 1 ? ", " : fmt::format(",\n{:{}}", "", indent + 1);
  text += '[';
  for (std::int64_t i = 0; i < sizes[0]; ++i) {
    if (i > 0) text += gap;
    if (is_cut && i == kEnd && sizes[0] > 2 * kEnd) {
      text.append("...").append(gap);
      i = sizes[0] - kEnd;
    }
    print(text, values, sizes.subspan(1), index * sizes[0] + i, indent + 1, is_cut);
  }
  text += ']';
}

nb::object list(const Values& values, Sizes sizes, std::int64_t index) {
  if (sizes.empty()) return values.visit(index, [](auto value) { return nb::cast(value); });
  nb::list items;
  for (std::int64_t i = 0; i < sizes[0]; ++i)
    items.append(list(values, sizes.subspan(1), index * sizes[0] + i));
  return items;
}

// NOLINTEND(misc-no-recursion)

}  // namespace

std::string printed(const Tensor& tensor) {
  const Values values(tensor);
  std::string text = "tensor(";
  if (tensor.elements() == 0) {
    text += "[]";
  } else {
    print(text, values, tensor.shape().sizes(), 0, static_cast<int>(text.size()),
          tensor.elements() > kMostPrinted);
  }
  return fmt::format("{}, {})", text, describe(tensor));
}

nb::object listed(const Tensor& tensor) { return list(Values(tensor), tensor.shape().sizes(), 0); }

}  // namespace lockstep::python
