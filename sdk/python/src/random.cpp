#include "random.hpp"

#include <lockstep/creation.hpp>

#include "environment.hpp"
#include "tensors.hpp"

namespace lockstep::python {
namespace {

thread_local Pass* current_pass = nullptr;

// What a trainer has set in place of the default stream, outside a pass.
thread_local std::optional<RandomStream> ambient;

template <void (*fill_with)(const Tensor&, RandomStream&, double, double)>
Tensor draw(const nb::args& sizes, double first, double second, RandomStream* random) {
  const Shape shape = shape_of(sizes);
  const Unlocked guard;
  Tensor y = empty(runtime(), shape);
  if (random == nullptr && current_pass != nullptr) {
    fill_with(y, current_pass->random, first, second);
  } else if (random == nullptr && ambient) {
    fill_with(y, *ambient, first, second);
  } else {
    const auto lock = lock_streams();
    fill_with(y, random != nullptr ? *random : runtime().random(), first, second);
  }
  return y;
}

}  // namespace

InPass::InPass(Pass& pass) noexcept : outer_(std::exchange(current_pass, &pass)) {}
InPass::~InPass() { current_pass = outer_; }
Pass* InPass::current() noexcept { return current_pass; }

std::unique_lock<std::recursive_mutex> lock_streams() {
  static auto* const kMutex = new std::recursive_mutex;
  return std::unique_lock(*kMutex);
}

void bind_random(nb::module_& module) {
  nb::class_<RandomStream>(module, "RandomStream",
                           "Streams that differ in seed, purpose or index are independent.")
      .def(nb::init<std::uint64_t, std::string_view, std::uint64_t>(), "seed"_a, "purpose"_a,
           "index"_a = 0)
      .def("derive", &RandomStream::derive, "purpose"_a, "index"_a = 0,
           "An independent stream, whatever this one has given so far.");

  // A seed for other libraries, which follows from a stream and does not use it up.
  module.def("seed_from", [](const RandomStream& random) { return random.derive("seed").next(); });

  // Returns the one before.
  module.def(
      "draw_on", [](std::optional<RandomStream> next) { return std::exchange(ambient, next); },
      "stream"_a.none());

  const auto signature = [](const char* name, const char* first, const char* second) {
    return signature_of(
        name, fmt::format("{}: float = 0.0, {}: float = 1.0, random: RandomStream | None = None",
                          first, second));
  };
  module.def("uniform", draw<fill_uniform>, "shape"_a, "low"_a = 0.0, "high"_a = 1.0,
             "random"_a = nb::none(), "f32 values from `low` up to and without `high`.",
             nb::sig(signature("uniform", "low", "high").c_str()));
  module.def("normal", draw<fill_normal>, "shape"_a, "mean"_a = 0.0, "deviation"_a = 1.0,
             "random"_a = nb::none(), "Normally distributed f32 values.",
             nb::sig(signature("normal", "mean", "deviation").c_str()));
}

}  // namespace lockstep::python
