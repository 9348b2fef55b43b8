// What a model learns, and the gradients that one shard gives for it.
//
// Thread safety: Parameters are a std::map. Gradients serve one thread at a time.
#pragma once

#include <functional>
#include <map>
#include <string>

#include <lockstep/tensor.hpp>

namespace lockstep {

class Linear;

namespace detail {
class Stepper;
}  // namespace detail

// By name, as a model file holds them.
using Parameters = std::map<std::string, Tensor>;

// Adds `more` to `parameters`. A name may come twice only for the very same tensor.
void merge(Parameters& parameters, const Parameters& more);

// Copies values, which may be on any Env, into the parameters. If a name, shape or type differs, it
// throws and changes nothing.
void assign(const Parameters& parameters, const Parameters& values);

class Gradients {
 public:
  explicit Gradients(const Parameters& parameters);

  // Adds one term to a parameter's gradient. `compute` must write all of the tensor that it gets,
  // which has the parameter's shape:
  //
  //   gradients.add("bias", [&](const Tensor& term) { sum(dy, 0, into(term)); });
  void add(const std::string& name, const std::function<void(const Tensor& term)>& compute);

  // The sum of the terms since the last clear, or zeros.
  [[nodiscard]] const Tensor& of(const std::string& name);

  void clear() noexcept;

 private:
  friend class detail::Stepper;
  friend class Linear;

  struct Entry {
    Tensor parameter;
    Tensor sum{};  // Allocated at its first use.
    bool is_set = false;
    bool is_trained = true;
  };

  [[nodiscard]] Entry& entry(const std::string& name);

  std::map<std::string, Entry> entries_;
};

}  // namespace lockstep
