#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include <lockstep/plugin/types.hpp>

namespace lockstep::plugin {
namespace {

template <class T>
class Float16s : public testing::Test {};
using Both = testing::Types<Half, BFloat16>;
TYPED_TEST_SUITE(Float16s, Both, );

// The value of finite bits without a sign, from the definition of the format.
template <class T>
double value_of(unsigned bits) {
  const int exponent = static_cast<int>(bits >> T::kFraction);
  const double fraction = std::ldexp(bits & ((1U << T::kFraction) - 1), -T::kFraction);
  return std::ldexp((exponent > 0 ? 1 : 0) + fraction, std::max(exponent, 1) - T::kBias);
}

TYPED_TEST(Float16s, EveryValueWidensExactlyAndComesBack) {
  for (unsigned bits = 0; bits < TypeParam::kInfinity; ++bits) {
    const double value = value_of<TypeParam>(bits);
    ASSERT_EQ(convert<double>(TypeParam{static_cast<std::uint16_t>(bits)}), value);
    ASSERT_EQ(convert<TypeParam>(value).bits, bits);
    ASSERT_EQ(convert<TypeParam>(-value).bits, bits | 0x8000U);
  }
}

TYPED_TEST(Float16s, EveryTieGoesToEvenAndAllElseToTheNearest) {
  for (unsigned bits = 0; bits < TypeParam::kInfinity; ++bits) {
    const double tie = (value_of<TypeParam>(bits) + value_of<TypeParam>(bits + 1)) / 2;
    ASSERT_EQ(convert<TypeParam>(tie).bits, bits + bits % 2);
    ASSERT_EQ(convert<TypeParam>(std::nextafter(tie, 0)).bits, bits);
    ASSERT_EQ(convert<TypeParam>(std::nextafter(tie, INFINITY)).bits, bits + 1);
  }
}

TYPED_TEST(Float16s, KeepInfinitiesAndNaNs) {
  EXPECT_EQ(convert<float>(convert<TypeParam>(-INFINITY)), -INFINITY);
  EXPECT_EQ(convert<float>(convert<TypeParam>(1e300)), INFINITY);
  EXPECT_TRUE(std::isnan(convert<float>(convert<TypeParam>(NAN))));
}

TEST(Convert, RoundsALongIntegerOnce) {
  const std::int64_t tie = (std::int64_t{1} << 60) + (std::int64_t{1} << 52);
  EXPECT_EQ(convert<double>(convert<BFloat16>(tie)), 0x1p60);
  EXPECT_EQ(convert<double>(convert<BFloat16>(tie + 1)), 0x1p60 + 0x1p53);
}

TEST(Convert, ToAnIntegerCutsAndSaturates) {
  EXPECT_EQ(convert<std::int32_t>(-2.9F), -2);
  EXPECT_EQ(convert<std::int32_t>(0x1p31F), std::numeric_limits<std::int32_t>::max());
  EXPECT_EQ(convert<std::int64_t>(-INFINITY), std::numeric_limits<std::int64_t>::min());
  EXPECT_EQ(convert<std::int64_t>(NAN), 0);
  EXPECT_EQ(convert<std::uint8_t>(-1), 0);
  EXPECT_EQ(convert<std::uint8_t>(std::int64_t{256}), 255);
}

}  // namespace
}  // namespace lockstep::plugin
