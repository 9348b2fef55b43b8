#include <Random123/philox.h>

#include <array>
#include <random>
#include <set>

#include <lockstep/plugin/philox.h>

#include "kernel/envs.hpp"

namespace lockstep::test {
namespace {

TEST(Philox, EqualsTheImplementationOfItsAuthors) {
  std::mt19937_64 random(1);
  const auto low = [](std::uint64_t value) { return static_cast<std::uint32_t>(value); };
  for (int i = 0; i < 1000; ++i) {
    const std::uint64_t key = random();
    const std::uint64_t stream = random();
    const std::uint64_t counter = random();
    const auto expected =
        r123::Philox4x32()({{low(counter), low(counter >> 32U), low(stream), low(stream >> 32U)}},
                           {{low(key), low(key >> 32U)}});
    ASSERT_THAT(lks_philox(key, stream, counter).words, testing::ElementsAreArray(expected.v));
  }
}

TEST(RandomStreams, ThatDifferInAnythingAreUnrelated) {
  std::set<std::uint64_t> values;
  std::size_t drawn = 0;
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    for (const char* purpose : {"", "a", "b", "aa", "a long purpose, 1", "a long purpose, 2"}) {
      for (std::uint64_t index = 0; index < 10; ++index) {
        const RandomStream parent(seed, purpose, index);
        for (RandomStream stream : {parent, parent.derive(purpose, index)}) {
          for (int i = 0; i < 10; ++i, ++drawn) values.insert(stream.next());
        }
      }
    }
  }
  EXPECT_EQ(values.size(), drawn);
}

TEST(RandomStreams, RepeatFromASavedPositionAndDeriveRegardlessOfUse) {
  RandomStream stream(3, "test");
  const RandomPosition child = stream.derive("child").position();
  EXPECT_EQ(stream.take(5).counter, 0);
  EXPECT_EQ(stream.position().counter, 2);
  RandomStream resumed(stream.position());
  EXPECT_EQ(resumed.next(), stream.next());
  EXPECT_EQ(stream.derive("child").position(), child);
}

TEST(RandomStreams, DrawBelowAHugeBoundWithoutBias) {
  // Taking a remainder alone would put half of the values in the first third.
  constexpr std::uint64_t kThird = std::uint64_t{1} << 62U;
  RandomStream stream(1, "test");
  std::array<int, 3> counts{};
  for (int i = 0; i < 9000; ++i) ++counts.at(stream.next_below(3 * kThird) / kThird);
  for (const int count : counts) EXPECT_NEAR(count, 3000, 200);
}

TEST(RandomStreams, TheDefaultOneFollowsFromTheSeedAlone) {
  const auto first_value = [](const char* backend, std::uint64_t seed) {
    Options options = on(backend);
    options.seed = seed;
    return Env(options).random().next();
  };
  EXPECT_EQ(first_value("cpu", 5), first_value("deferred", 5));
  EXPECT_NE(first_value("cpu", 5), first_value("cpu", 6));
}

}  // namespace
}  // namespace lockstep::test
