// Each length and offset in a frame from another host, at its limit and just beyond.
#include "collectives/frame.hpp"

#include <gtest/gtest.h>

namespace lockstep::cpu {
namespace {

using Kind = FrameHead::Kind;

bool is_taken(const FrameHead& head, std::size_t body) {
  constexpr FrameLimits kLimits{.slot_bytes = 100,
                                .mailbox_bytes = 50,
                                .mailboxes = {50, 150},
                                .pipe_room = 20,
                                .read = 7,
                                .written = 9,
                                .cause_bytes = 30};
  return flaw_in(head, body, kLimits).empty();
}

TEST(Frames, StayWithinTheSlotEvenIfTheirEndWrapsRound) {
  EXPECT_TRUE(is_taken({Kind::slot, 1, 32}, 68));
  EXPECT_FALSE(is_taken({Kind::slot, 1, 32}, 69));
  EXPECT_FALSE(is_taken({Kind::slot, 1, 101}, 0));
  EXPECT_FALSE(is_taken({Kind::slot, 1, ~std::uint64_t{0}}, 2));
}

TEST(Frames, FillOnlyTheMailboxesOfTheirOwnPair) {
  EXPECT_TRUE(is_taken({Kind::mailbox, 1, 50}, 50));
  EXPECT_TRUE(is_taken({Kind::mailbox, 1, 150}, 1));
  EXPECT_FALSE(is_taken({Kind::mailbox, 1, 50}, 51));
  EXPECT_FALSE(is_taken({Kind::mailbox, 1, 100}, 1));
  EXPECT_FALSE(is_taken({Kind::mailbox, 1, 1U << 30U}, 0));
}

TEST(Frames, KeepAPipesCountersPossible) {
  EXPECT_TRUE(is_taken({Kind::written}, 20));
  EXPECT_FALSE(is_taken({Kind::written}, 21));
  for (const std::uint64_t read : {6, 7, 9, 10})
    EXPECT_EQ(is_taken({Kind::read, read}, 0), read == 7 || read == 9);
}

TEST(Frames, AreOfAKnownKindAndHaveAWholeError) {
  EXPECT_TRUE(is_taken({Kind::failure}, 30));
  EXPECT_FALSE(is_taken({Kind::failure}, 29));
  EXPECT_FALSE(is_taken({std::bit_cast<Kind>(std::uint64_t{7})}, 0));
}

}  // namespace
}  // namespace lockstep::cpu
