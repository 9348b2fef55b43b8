// The definitions of filling, casting, gathering and drawing.
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include <lockstep/plugin/elementary.h>
#include <lockstep/plugin/operations.h>
#include <lockstep/plugin/philox.h>

#include "check/operation_test.hpp"

namespace lockstep::check {
namespace {

void fill(const OperationTest& test) {
  const std::size_t size = plugin::type_size(test.type);
  const auto expect = [&](int count, int64_t bits) {
    Array y{test.type, Bytes(count * size)};
    for (int i = 0; i < count; ++i) std::memcpy(&y.bytes[i * size], &bits, size);
    test.expect({copied(y), count, bits});
  };
  for (const int count : {0, 1, 17, 70'001, kLarge}) expect(count, -0x3EDC'BA98'7654'3211);
  expect(5, -3);  // A NaN in every floating type.
}

// Values at the edges of every type, ties, and near ties that rounding twice would get wrong.
Array awkward_values(lks_type type) {
  Doubles values = noise(LKS_F64, 300, 1, 300);
  for (const double value : {0.0,
                             kInfinity,
                             kOddNaN,
                             1e10,
                             1e-7,
                             1e-40,
                             0x1p-25,
                             0x1.8p-24,
                             0x1p-134,
                             65'519.0,
                             65'520.0,
                             255.5,
                             256.0,
                             1 + 0x1p-11,
                             1 + 0x1p-11 + 0x1p-40,
                             1 + 0x1p-8,
                             1 + 0x1p-8 + 0x1p-40,
                             1 + 0x3p-8,
                             0x1p24 + 0x1p16 + 1,
                             0x1p31,
                             0x1p63,
                             0x1.FFp127,
                             1e300,
                             1e-300}) {
    values.insert(values.end(), {value, -value});
  }
  Array array = Array::of(type, values);
  for (const int bit : {0, 36, 52}) {
    if (type == LKS_I64) array.append((int64_t{1} << 60) + (int64_t{1} << bit) + 1);
  }
  return array;
}

void cast(const OperationTest& test) {
  for (lks_type from = 0; from < plugin::kTypeCount; ++from) {
    for (const Array& x : {Array{from, {}}, awkward_values(from)}) {
      Array y{test.type, {}};
      plugin::visit_type(test.type, [&]<class To>(To) {
        plugin::visit_type(from, [&]<class From>(From) {
          for (std::size_t i = 0; i < x.size(); ++i) y.append(plugin::convert<To>(x.get<From>(i)));
        });
      });
      test.expect({exactly(y), x, x.size(), from});
    }
  }
  for (const int count : {70'001, kLarge}) {
    const Doubles many = generate(count, [](int64_t i) { return static_cast<double>(i % 251); });
    test.expect({exactly(Array::of(test.type, many)), Array::of(LKS_U8, many), count, int{LKS_U8}});
  }
}

void gather_rows(const OperationTest& test) {
  constexpr int kRows = 5;
  for (const auto& [count, columns] :
       {std::array{0, 3}, {4, 0}, {4, 1}, {9, 3}, {4, 16}, {100, 784}, {1343, 784}}) {
    const std::size_t row_bytes = columns * plugin::type_size(test.type);
    Doubles values = noise(test.type, int64_t{kRows} * columns, 1, 200);
    if (columns > 1) values.back() = kOddNaN;
    const Array table = Array::of(test.type, values);
    std::vector<int64_t> indices(count);
    Array y{test.type, {}};
    for (int i = 0; i < count; ++i) {
      indices[i] = (4 + i * i) % kRows;
      const auto row = std::span(table.bytes).subspan(indices[i] * row_bytes, row_bytes);
      y.bytes.insert(y.bytes.end(), row.begin(), row.end());
    }
    if (columns == 3 && count > 0) {
      for (const int64_t wrong : {int64_t{-1}, int64_t{kRows}, int64_t{1} << 40}) {
        std::vector<int64_t> some = indices;
        some[2] = wrong;
        test.expect_refusal({exactly(y), table, Array::of_indices(some), count, kRows, columns});
      }
    }
    test.expect({copied(y), table, Array::of_indices(indices), count, kRows, columns});
  }
}

// The counter crosses 32 bits within a call.
constexpr std::uint64_t kKey = 0xFEDCBA9876543210;
constexpr std::uint64_t kStream = 0x8000000100000002;
constexpr std::uint64_t kCounter = 0xFFFFFF00;
constexpr std::array kDraws{0, 1, 6, 40'003, kLarge};

double unit(int64_t i) {
  return lks_unit_float(lks_philox(kKey, kStream, kCounter + i / 4).words[i % 4]);
}

void uniform(const OperationTest& test) {
  for (const std::array<double, 2> bounds : {std::array{-2.1, 1.3}, {1, 1 + 0x1p-23}, {3, 3}}) {
    const float low = single(bounds[0]);
    const float high = single(bounds[1]);
    for (const int count : kDraws) {
      const Doubles y = generate(count, [&](int64_t i) {
        return std::min(low + single(unit(i)) * (high - low), std::nextafter(high, low));
      });
      test.expect(
          {exactly(Array::of(LKS_F32, y)), count, bounds[0], bounds[1], kKey, kStream, kCounter});
    }
  }
}

void normal(const OperationTest& test) {
  constexpr double kMean = 1.1;
  constexpr double kDeviation = 1.9;
  for (const int count : kDraws) {
    const Doubles y = generate(count, [](int64_t i) {
      const double radius = std::sqrt(-2 * std::log(1 - unit(i / 2 * 2)));
      const double angle = 2 * std::numbers::pi * unit(i / 2 * 2 + 1);
      return kMean + kDeviation * radius * (i % 2 == 0 ? std::cos(angle) : std::sin(angle));
    });
    const Doubles exact = generate(count, [](int64_t i) {
      const float radius = std::sqrt(-2 * lks_log(1 - single(unit(i / 2 * 2))));
      const float angle = 2 * single(unit(i / 2 * 2 + 1));
      return single(kMean) +
             single(kDeviation) * (radius * (i % 2 == 0 ? lks_cospi(angle) : lks_sinpi(angle)));
    });
    test.expect({near(Array::of(LKS_F32, exact), y, Doubles(count, 3e-5)), count, kMean, kDeviation,
                 kKey, kStream, kCounter});
  }
}

void dropout(const OperationTest& test) {
  for (const double probability : {0.0, 0.3, 1.0}) {
    for (const int count : kDraws) {
      Doubles x = noise(LKS_F32, count, 1);
      if (count > 1) x[1] = kOddNaN;
      const Doubles y = generate(count, [&](int64_t i) {
        return unit(i) < single(probability) ? 0 : single(x[i]) * (1 / (1 - single(probability)));
      });
      test.expect({exactly(Array::of(LKS_F32, y)), Array::of(LKS_F32, x), count, probability, kKey,
                   kStream, kCounter},
                  {1});
    }
  }
}

}  // namespace

std::vector<Reference> creation_references() {
  return {{LKS_OP_FILL, plugin::kAllTypes, fill},
          {LKS_OP_CAST, plugin::kAllTypes, cast},
          {LKS_OP_GATHER_ROWS, plugin::kAllTypes, gather_rows},
          {LKS_OP_UNIFORM, plugin::kF32, uniform},
          {LKS_OP_NORMAL, plugin::kF32, normal},
          {LKS_OP_DROPOUT, plugin::kF32, dropout}};
}

}  // namespace lockstep::check
