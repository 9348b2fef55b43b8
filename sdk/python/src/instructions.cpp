// Python functions as instructions.
#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include <lockstep/detail/backend.hpp>

#include "arrays.hpp"
#include "environment.hpp"
#include "errors.hpp"
#include "module.hpp"

namespace lockstep::python {
namespace {

struct TensorUse {
  Tensor tensor;
  Access access;
};

// An array may outlive the function, as in a traceback, so it must keep its memory. It gets the
// tensor's own while the program still has that, and else a copy.
class PythonTask final : public detail::Task {
 public:
  struct Parameter {
    detail::WeakBuffer buffer;  // A Buffer would hide the memory from the window's bound.
    Shape shape;
    Type type;
  };
  struct Plan {
    Reference function;
    std::vector<Parameter> parameters;
  };

  explicit PythonTask(Plan plan) : plan_(std::move(plan)) {}

  // On the main thread, Ctrl-C would land in the function, and not in the wait.
  [[nodiscard]] bool needs_worker() const noexcept override { return true; }

  detail::Progress step(const detail::Context& context) override {
    const Locked gil;
    nb::list arrays;
    std::vector<std::byte*> memory(context.bindings.size());
    for (std::size_t i = 0; i < memory.size(); ++i) {
      const auto& [weak, shape, type] = plan_.parameters[i];
      const detail::Binding& binding = context.bindings[i];
      nb::object owner;
      if (const Buffer buffer = weak.lock(); buffer && detail::host_address(buffer) != nullptr) {
        memory[i] = binding.host;
        owner = nb::cast(Tensor(buffer, shape, type));
      }
      arrays.append(numpy_array(shape, type, memory[i], owner, binding.access != Access::read));
      if (!owner && binding.access != Access::write)
        std::copy_n(binding.host, binding.size, memory[i]);
    }
    call_with(plan_.function.get(), nb::tuple(arrays));
    for (std::size_t i = 0; i < memory.size(); ++i) {
      const detail::Binding& binding = context.bindings[i];
      if (memory[i] != binding.host && binding.access != Access::read)
        std::copy_n(memory[i], binding.size, binding.host);
    }
    return detail::Progress::done;
  }

 private:
  Plan plan_;
};

void submit(const nb::callable& function, const nb::args& given, std::optional<std::string> name) {
  if (!name) name = nb::str(nb::getattr(function, "__name__", nb::str("function"))).c_str();
  PythonTask::Plan plan{Reference(function), {}};
  std::vector<Use> uses;
  for (const nb::handle each : given) {
    if (!nb::isinstance<TensorUse>(each)) {
      throw nb::type_error(
          fmt::format("submit takes reads(x), writes(x) or updates(x), not {}", kind_of(each))
              .c_str());
    }
    const auto& [tensor, access] = nb::cast<const TensorUse&>(each);
    if (tensor.type() == Type::bf16) refuse("submit: NumPy has no bf16. Cast the tensor to f32.");
    uses.push_back({&tensor.buffer(), access});
    plan.parameters.push_back({detail::WeakBuffer(tensor.buffer()), tensor.shape(), tensor.type()});
  }
  const Unlocked guard;
  detail::submit(runtime(),
                 {*name, detail::Lane::host, uses, detail::TaskMaker::of<PythonTask>(plan)});
}

}  // namespace

void bind_instructions(nb::module_& module) {
  const nb::class_<TensorUse> uses(module, "Use", "How a submitted function uses a tensor.");
  const auto add_use = [&](const char* name, Access access, const char* doc) {
    module.def(name, [access](const Tensor& x) { return TensorUse{x, access}; }, "x"_a, doc);
  };
  add_use("reads", Access::read, "The function gets a read-only array.");
  add_use("writes", Access::write, "The function sets every element, and ignores what was there.");
  add_use("updates", Access::update, "The function reads and writes.");
  module.def("submit", submit, "function"_a, "uses"_a, "name"_a = nb::none(),
             nb::sig("def submit(function: Callable[..., object], *uses: Use, "
                     "name: str | None = None) -> None"),
             "Runs the function on a worker, in program order, with a NumPy array for each use.");
}

}  // namespace lockstep::python
