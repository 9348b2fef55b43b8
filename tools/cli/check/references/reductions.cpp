// The definitions of sum, max and argmax.
#include <algorithm>
#include <array>
#include <cmath>

#include <lockstep/plugin/operations.h>

#include "check/operation_test.hpp"

namespace lockstep::check {
namespace {

// Calls body(x, outer, length, inner) for shapes that are short and long along each axis.
void for_shapes(lks_type type,
                const std::function<void(Doubles, int64_t, int64_t, int64_t)>& body) {
  for (const auto& [outer, length, inner] : {std::array{1, 1, 1},
                                             {33, 10, 1},
                                             {1, 32, 257},
                                             {3, 5, 7},
                                             {2, 1000, 1},
                                             {1, 140'003, 1},
                                             {2, 600, 130},
                                             {1, 40'000, 2},
                                             {1, kLarge, 1},
                                             {1031, 1021, 1},
                                             {1, 2, kLarge},
                                             {0, 4, 3},
                                             {3, 4, 0}}) {
    body(noise(type, int64_t{outer} * length * inner, 3), outer, length, inner);
  }
}

void sum(const OperationTest& test) {
  const auto expect = [&](const Doubles& x, int64_t outer, int64_t length, int64_t inner,
                          double epsilon) {
    std::vector<long double> sums(outer * inner);
    Doubles tolerances(outer * inner);
    for (int64_t i = 0; i < outer * length * inner; ++i) {
      const int64_t output = i / inner / std::max<int64_t>(length, 1) * inner + i % inner;
      sums[output] += x[i];
      tolerances[output] += static_cast<double>(length) * epsilon * std::abs(x[i]);
    }
    const auto in_order = [&](int64_t output) {
      double total = 0;
      plugin::visit_float(test.type, [&]<class T>(T) {
        std::vector<T> terms(length);
        for (int64_t i = 0; i < length; ++i)
          terms[i] = static_cast<T>(x[(output / inner * length + i) * inner + output % inner]);
        if (length > 0) total = tree_sum(std::move(terms));
      });
      return total;
    };
    test.expect({near(Array::of(test.type, generate(outer * inner, in_order)),
                      {sums.begin(), sums.end()}, tolerances),
                 Array::of(test.type, x), outer, length, inner});
  };
  expect({}, 2, 0, 3, 0);
  const double least = test.type == LKS_F32 ? 0x1p-149 : 0x1p-1074;
  const Doubles awkward{-0.0,       -0.0, -0.0,    1, -1,        -0.0, least,     least,
                        -3 * least, 1,    kOddNaN, 2, kInfinity, 1,    -kInfinity};
  expect(awkward, 5, 3, 1, 0);
  expect(awkward, 1, 1, 15, 0);
  for_shapes(test.type, [&](Doubles x, int64_t outer, int64_t length, int64_t inner) {
    expect(x, outer, length, inner, test.type == LKS_F32 ? 0x1p-23 : 0x1p-52);
    // A long sum could lose an element within its tolerance. Small whole numbers add up exactly.
    for (double& value : x) value = std::ceil(4 * value + 4);
    expect(x, outer, length, inner, 0);
  });
}

template <bool GivesPlaces>
void greatest(const OperationTest& test) {
  const auto expect = [&](const Doubles& x, int64_t outer, int64_t length, int64_t inner) {
    Doubles values(outer * inner, -kInfinity);
    Doubles places(outer * inner);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const int64_t output = i / (length * inner) * inner + i % inner;
      if (x[i] <= values[output] || std::isnan(values[output])) continue;
      values[output] = x[i];
      const int64_t place = i / inner % length;
      places[output] = static_cast<double>(place);
    }
    test.expect({exactly(GivesPlaces ? Array::of(LKS_I64, places) : Array::of(test.type, values)),
                 Array::of(test.type, x), outer, length, inner});
  };
  for_shapes(test.type, [&](Doubles x, int64_t outer, int64_t length, int64_t inner) {
    for (double& value : x)
      value = rounded(test.type, std::min(value, 0.875) - 2);  // Ties, and all below 0.
    expect(x, outer, length, inner);
  });
  expect({-0.0, 0.0, -1, 0.0, -0.0, -1}, 2, 3, 1);
  Doubles x(200'000, -kInfinity);
  x[5] = kInfinity;
  x[70'000] = x[90'000] = kOddNaN;
  expect(x, 2, 100'000, 1);
}

}  // namespace

std::vector<Reference> reduction_references() {
  using plugin::kFloats;
  return {{LKS_OP_SUM, kFloats, sum},
          {LKS_OP_MAX, kFloats, greatest<false>},
          {LKS_OP_ARGMAX, kFloats, greatest<true>}};
}

}  // namespace lockstep::check
