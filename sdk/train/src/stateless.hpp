// A callback that is no more than its hooks.
#pragma once

#include <lockstep/callback.hpp>

namespace lockstep::detail {

class StatelessCallback final : public Callback {
 public:
  StatelessCallback(std::string name, Hook hook) : name_(std::move(name)), hook_(std::move(hook)) {}

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] std::vector<Hook> hooks() override { return {hook_}; }

 private:
  std::string name_;
  Hook hook_;
};

}  // namespace lockstep::detail
