// Test data for tensors, and comparisons with references in double precision.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include <lockstep/lockstep.hpp>

#include "support/errors.hpp"

namespace lockstep::test {

using Doubles = std::vector<double>;
using Indices = std::vector<std::int64_t>;

inline constexpr std::array kTypes{Type::f32, Type::f64, Type::f16, Type::bf16,
                                   Type::i32, Type::i64, Type::u8};

template <class Visitor>
auto visit(Type type, const Visitor& visitor) {
  return plugin::visit_type(static_cast<lks_type>(type), visitor);
}

// Values that a float holds exactly, from a generator that Lockstep does not use.
inline Doubles noise(std::int64_t count, unsigned seed, float bound = 1) {
  std::mt19937 generator(seed);
  std::uniform_real_distribution<float> distribution(-bound, bound);
  Doubles values(count);
  for (double& value : values) value = distribution(generator);
  return values;
}

// Both convert on the host, so that no test depends on the backend's cast.
inline Tensor tensor_of(const Runtime& runtime, const Doubles& values, const Shape& shape,
                        Type type = Type::f32) {
  return visit(type, [&]<class T>(T) {
    std::vector<T> converted(values.size());
    std::ranges::transform(values, converted.begin(), convert<T, double>);
    return tensor(runtime, converted, shape);
  });
}

inline Doubles values_in(const Tensor& x) {
  return visit(x.type(), [&]<class T>(T) {
    Doubles values(x.elements());
    std::ranges::transform(x.to_vector<T>(), values.begin(), convert<double, T>);
    return values;
  });
}

inline double rounded(double value, Type type) {
  return visit(type, [&]<class T>(T) { return convert<double>(convert<T>(value)); });
}

// Whether each element is within tolerance(i) of expected(i). A NaN matches a NaN.
template <class Expected, class Tolerance>
testing::AssertionResult is_near(const Tensor& x, const Expected& expected,
                                 const Tolerance& tolerance) {
  const Doubles values = values_in(x);
  for (std::int64_t i = 0; i < x.elements(); ++i) {
    const double wanted = expected(i);
    if (values[i] == wanted || std::abs(values[i] - wanted) <= tolerance(i)) continue;
    if (std::isnan(values[i]) && std::isnan(wanted)) continue;
    return testing::AssertionFailure()
           << "element " << i << " of " << describe(x) << " is " << values[i] << ", not " << wanted;
  }
  return testing::AssertionSuccess();
}

// Whether each element is expected(i), rounded to the tensor's type.
template <class Expected>
testing::AssertionResult is_exactly(const Tensor& x, const Expected& expected) {
  return is_near(
      x, [&](std::int64_t i) { return rounded(expected(i), x.type()); },
      [](std::int64_t) { return 0; });
}

// On the backend that LOCKSTEP_BACKEND names.
class WithEnv : public testing::Test {
 protected:
  Tensor make(const Doubles& values, Type type = Type::f32) const {
    return tensor_of(env, values, {std::ssize(values)}, type);
  }

  Env env;
};

}  // namespace lockstep::test
