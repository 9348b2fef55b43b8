// Calls a backend's operation by name, such as one that only its plugin has.
//
// Thread safety: an Operation does not change, so threads may share it.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include <lockstep/plugin/detail/signature.hpp>
#include <lockstep/tensor.hpp>

namespace lockstep {

// A tensor, a whole number or a real one. It lasts for one call.
class Argument {
 public:
  // NOLINTBEGIN(google-explicit-constructor): these convert the items of a list.
  Argument(const Tensor& tensor) : tensor_(&tensor) {}
  Argument(double real) : is_real_(true), value_{.real = real} {}
  template <std::integral Integer>
  Argument(Integer integer) : value_{.integer = static_cast<std::int64_t>(integer)} {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend class Operation;

  const Tensor* tensor_ = nullptr;
  bool is_real_ = false;
  lks_argument value_{};
};

// A value type, valid for every Env of the backend that it came from.
class Operation {
 public:
  Operation(const Runtime& runtime, std::string_view name);

  // Whether the backend has it for this type. If not, a call throws ErrorCode::unsupported.
  [[nodiscard]] bool supports(Type type) const noexcept {
    return (entry_.types & LKS_BIT(static_cast<int>(type))) != 0;
  }

  // Submits it, with the dependencies that its signature declares. The kinds of the arguments are
  // checked, and so is that an output overlaps no other tensor, unless `in_place` lets it be the
  // very same as an input. Sizes are not: the caller answers for those.
  void operator()(Type type, std::initializer_list<Argument> arguments,
                  bool in_place = false) const;

  // Empty if the backend lacks it.
  [[nodiscard]] std::string_view signature() const noexcept { return entry_.signature; }

 private:
  class Call;

  [[nodiscard]] const Runtime& check(Type type, std::initializer_list<Argument> arguments,
                                     bool in_place) const;

  [[noreturn]] void refuse_type(Type type, std::initializer_list<Argument> arguments) const;

  const lks_backend* identity_;  // The plugin's own table.
  std::string backend_;
  std::string name_;
  lks_operation entry_{0, "", "", 0, nullptr, nullptr};
  plugin::detail::Signature signature_;
};

}  // namespace lockstep
