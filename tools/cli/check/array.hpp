// Values on the host: the inputs of a check, and the results that it expects.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#include <lockstep/plugin/types.hpp>

#include "check/fixture.hpp"

namespace lockstep::check {

using Doubles = std::vector<double>;
using std::int64_t;

struct Array {
  lks_type type = LKS_F32;
  Bytes bytes;

  // The values, converted as lks.cast would.
  [[nodiscard]] static Array of(lks_type type, const Doubles& values);
  [[nodiscard]] static Array of_indices(const std::vector<int64_t>& values);

  [[nodiscard]] std::size_t size() const { return bytes.size() / plugin::type_size(type); }
  [[nodiscard]] Doubles values() const;
  [[nodiscard]] Array canonical() const;  // With the one NaN of the arithmetic for any other.
  [[nodiscard]] Array reversed() const;

  template <class T>
  [[nodiscard]] T get(std::size_t place) const {
    T value;
    std::memcpy(&value, &bytes[place * sizeof(T)], sizeof(T));
    return value;
  }

  template <class T>
  void append(T value) {
    const auto more = std::as_bytes(std::span(&value, 1));
    bytes.insert(bytes.end(), more.begin(), more.end());
  }
};

[[nodiscard]] Doubles generate(int64_t count, const std::function<double(int64_t)>& value);

// Values within the bound that the type holds exactly, and that use all of its digits.
[[nodiscard]] Doubles noise(lks_type type, int64_t count, std::uint64_t seed, double bound = 1);

[[nodiscard]] double rounded(lks_type type, double value);

// The order of lks.sum, for at least one value.
template <class T>
[[nodiscard]] T tree_sum(std::vector<T> values) {
  for (std::size_t apart = 1; apart < values.size(); apart *= 2) {
    for (std::size_t i = 0; i + apart < values.size(); i += 2 * apart)
      values[i] += values[i + apart];
  }
  return values[0];
}

// Bit for bit. In the first, any NaN matches any other.
void expect_exactly(std::string_view what, const Array& got, const Array& wanted);
void expect_identical(std::string_view what, const Array& got, const Array& wanted);
void expect_near(std::string_view what, const Array& got, const Doubles& wanted,
                 const Doubles& tolerances);

}  // namespace lockstep::check
