#include "check/array.hpp"

#include <algorithm>
#include <cmath>
#include <random>

namespace lockstep::check {

using plugin::convert;
using plugin::visit_type;

Array Array::of(lks_type type, const Doubles& values) {
  Array array{type, Bytes(values.size() * plugin::type_size(type))};
  visit_type(type, [&]<class T>(T) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const T value = convert<T>(values[i]);
      std::memcpy(&array.bytes[i * sizeof(T)], &value, sizeof(T));
    }
  });
  return array;
}

Array Array::of_indices(const std::vector<int64_t>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {LKS_I64, {bytes.begin(), bytes.end()}};
}

Doubles Array::values() const {
  Doubles all(size());
  visit_type(type, [&]<class T>(T) {
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = convert<double>(get<T>(i));
  });
  return all;
}

Array Array::canonical() const {
  Array result = *this;
  visit_type(type, [&]<class T>(T) {
    for (std::size_t i = 0; i < size(); ++i) {
      const T value = plugin::canonical(get<T>(i));
      std::memcpy(&result.bytes[i * sizeof(T)], &value, sizeof(T));
    }
  });
  return result;
}

Array Array::reversed() const {
  Array result{type, {}};
  visit_type(type, [&]<class T>(T) {
    for (std::size_t i = size(); i-- > 0;) result.append(get<T>(i));
  });
  return result;
}

Doubles generate(int64_t count, const std::function<double(int64_t)>& value) {
  Doubles values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = value(i);
  return values;
}

Doubles noise(lks_type type, int64_t count, std::uint64_t seed, double bound) {
  std::mt19937_64 generator(seed);
  const auto draw = [&](int64_t) {
    return (static_cast<double>(generator() >> 11U) * 0x1p-52 - 1) * bound;
  };
  return Array::of(type, generate(count, draw)).values();
}

double rounded(lks_type type, double value) {
  return visit_type(type, [&]<class T>(T) { return convert<double>(convert<T>(value)); });
}

void expect_exactly(std::string_view what, const Array& got, const Array& wanted) {
  if (got.bytes == wanted.bytes) return;
  const Doubles ours = got.values();
  const Doubles theirs = wanted.values();
  const std::size_t size = plugin::type_size(got.type);
  for (std::size_t i = 0; i < ours.size(); ++i) {
    if (std::memcmp(&got.bytes[i * size], &wanted.bytes[i * size], size) == 0) continue;
    if (std::isnan(ours[i]) && std::isnan(theirs[i])) continue;
    if (got.type == LKS_I64)
      fail("{}: element {} is {}, not {}", what, i, got.get<int64_t>(i), wanted.get<int64_t>(i));
    fail("{}: element {} is {}, not exactly {}", what, i, ours[i], theirs[i]);
  }
}

void expect_identical(std::string_view what, const Array& got, const Array& wanted) {
  expect_exactly(what, got, wanted);
  const auto [ours, theirs] = std::ranges::mismatch(got.bytes, wanted.bytes);
  if (ours == got.bytes.end()) return;
  const std::size_t size = plugin::type_size(got.type);
  const std::size_t place = (ours - got.bytes.begin()) / size;
  const auto bits = [&](const Array& array) {
    std::uint64_t word = 0;
    std::memcpy(&word, &array.bytes[place * size], size);
    return word;
  };
  fail("{}: element {} is the NaN {:#x}, not {:#x}", what, place, bits(got), bits(wanted));
}

void expect_near(std::string_view what, const Array& got, const Doubles& wanted,
                 const Doubles& tolerances) {
  const Doubles values = got.values();
  for (std::size_t i = 0; i < values.size(); ++i) {
    const bool is_near = std::isfinite(wanted[i]) ? std::abs(values[i] - wanted[i]) <= tolerances[i]
                                                  : values[i] == wanted[i];
    if (is_near || (std::isnan(values[i]) && std::isnan(wanted[i]))) continue;
    fail("{}: element {} is {}, not within {:.3g} of {}", what, i, values[i], tolerances[i],
         wanted[i]);
  }
}

}  // namespace lockstep::check
