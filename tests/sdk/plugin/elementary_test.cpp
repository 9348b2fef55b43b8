#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include <lockstep/plugin/elementary.h>

namespace lockstep::test {
namespace {

constexpr float kEndless = std::numeric_limits<float>::infinity();

// The greatest error, in units in the last place, over a sample of all floats within the bounds.
double worst_error(float (*function)(float), long double (*exact)(long double), float low,
                   float high) {
  double worst = 0;
  for (std::uint64_t bits = 0; bits < std::uint64_t{1} << 32U; bits += 8191) {
    const auto x = std::bit_cast<float>(static_cast<std::uint32_t>(bits));
    if (std::isnan(x) || x < low || x > high) continue;
    const long double wanted = exact(x);
    const float rounded = std::abs(static_cast<float>(wanted));
    const auto error = static_cast<double>(std::abs(function(x) - wanted) /
                                           (std::nextafter(rounded, kEndless) - rounded));
    if (!(error <= worst)) worst = error;
  }
  return worst;
}

// Exact at the zeros, which a multiple of a rounded pi would miss.
long double exact_sinpi(long double x) {
  const long double whole = std::round(x);
  return std::sin(std::numbers::pi_v<long double> * (x - whole)) *
         (std::fmod(whole, 2) == 0 ? 1 : -1);
}

TEST(ElementaryFunctions, AreWithinTwoUnitsInTheLastPlace) {
  EXPECT_LT(worst_error(lks_exp, [](long double x) { return std::exp(x); }, -200, 88.7F), 2);
  EXPECT_LT(worst_error(lks_log, [](long double x) { return std::log(x); }, 1e-45F, 3.4e38F), 2);
  EXPECT_LT(worst_error(lks_sinpi, exact_sinpi, -0x1p21F, 0x1p21F), 2);
  EXPECT_LT(worst_error(
                lks_cospi, [](long double x) { return exact_sinpi(x + 0.5L); }, -0x1p21F, 0x1p21F),
            2);
}

TEST(ElementaryFunctions, AreExactAtTheirEdges) {
  EXPECT_EQ(lks_exp(0), 1);
  EXPECT_EQ(lks_exp(-kEndless), 0);
  EXPECT_EQ(lks_exp(-103.3F), 0x1p-149F);
  EXPECT_EQ(lks_exp(88.73F), kEndless);
  EXPECT_EQ(lks_log(1), 0);
  EXPECT_EQ(lks_log(-0.0F), -kEndless);
  EXPECT_EQ(lks_log(kEndless), kEndless);
  for (const float undefined : {lks_log(-1), lks_log(NAN), lks_exp(NAN), lks_sinpi(NAN)})
    EXPECT_TRUE(std::isnan(undefined));
  EXPECT_EQ(lks_sinpi(1.5F), -1);
  EXPECT_EQ(lks_cospi(0.5F), 0);
}

// They are part of the arithmetic, so no later change may move a bit.
TEST(ElementaryFunctions, KeepTheirBits) {
  std::uint64_t digest = 0;
  for (int i = 1; i < 100'000; ++i) {
    const float x = static_cast<float>(i) / 1024;
    for (const float value : {lks_exp(-x), lks_log(x), lks_sinpi(x), lks_cospi(x)})
      digest = digest * 0x100000001B3U + std::bit_cast<std::uint32_t>(value);
  }
  EXPECT_EQ(digest, 12126391566114513048U);
}

}  // namespace
}  // namespace lockstep::test
