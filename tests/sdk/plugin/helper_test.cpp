#include <gtest/gtest.h>

#include <set>

#include <lockstep/plugin/detail/signature.hpp>
#include <lockstep/plugin/error.hpp>
#include <lockstep/plugin/shard_tree.hpp>

namespace lockstep::plugin {
namespace {

// Every sum that adding neighbours level by level ever forms.
std::set<std::pair<std::int64_t, std::int64_t>> sums_of(std::int64_t shards) {
  std::set<std::pair<std::int64_t, std::int64_t>> sums;
  for (std::int64_t width = 1; width < 2 * shards; width *= 2) {
    for (std::int64_t i = 0; i < shards; i += width) sums.emplace(i, std::min(i + width, shards));
  }
  return sums;
}

TEST(ShardTree, ARankMayAddOnlyWholeSubtrees) {
  for (std::int64_t shards = 1; shards <= 40; ++shards) {
    const auto sums = sums_of(shards);
    for (std::int64_t ranks = 1; ranks <= shards; ++ranks) {
      std::int64_t next = 0;
      for (std::int64_t rank = 0; rank < ranks; ++rank) {
        for (const Range subtree : subtrees_of(part_of(shards, ranks, rank), shards)) {
          ASSERT_EQ(subtree.begin, next);
          ASSERT_TRUE(sums.contains({subtree.begin, subtree.end}));
          next = subtree.end;
        }
      }
      ASSERT_EQ(next, shards);
    }
  }
}

TEST(ShardTree, TheFirstPartsGetOneMore) {
  EXPECT_EQ(part_of(10, 4, 0), (Range{0, 3}));
  EXPECT_EQ(part_of(10, 4, 1), (Range{3, 6}));
  EXPECT_EQ(part_of(10, 4, 2), (Range{6, 8}));
  EXPECT_EQ(part_of(2, 4, 3), (Range{2, 2}));
}

TEST(Signatures, AreReadOrRefused) {
  using detail::parse_signature;
  using detail::Signature;
  using enum detail::ArgumentKind;
  EXPECT_EQ(parse_signature("write y, read x, update z, int n, real r"),
            (Signature{{write, read, update, integer, real}, 5}));
  EXPECT_FALSE(parse_signature("write y, float x"));
  std::string seventeen = "int a";
  for (int i = 0; i < 16; ++i) seventeen += ", int a";
  EXPECT_FALSE(parse_signature(seventeen));
}

TEST(Guard, LetsNoExceptionOutAndCutsTextBetweenCharacters) {
  ErrorSlot error;
  EXPECT_EQ(guard(&error, [] { throw std::bad_alloc(); }), LKS_OUT_OF_MEMORY);
  EXPECT_EQ(guard(&error, [] { throw 1; }), LKS_FAILED);
  std::string accents;
  for (int i = 0; i < 1000; ++i) accents += "é";
  EXPECT_EQ(guard(&error, [&] { throw Error::lost_device(accents); }), LKS_FAILED);
  EXPECT_EQ(error.device_lost, 1);
  EXPECT_EQ(error.text(), accents.substr(0, sizeof(error.message) - 2));
}

}  // namespace
}  // namespace lockstep::plugin
