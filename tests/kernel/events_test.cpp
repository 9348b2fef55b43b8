#include <stdexcept>

#include <lockstep/events.hpp>

#include "support/errors.hpp"

namespace lockstep::test {
namespace {

using testing::ElementsAre;

class Listeners : public testing::Test {
 protected:
  Listener noting(const std::string& name, Filter filter = {}, int order = 0) {
    return {name,
            [this, name](const std::any& payload) {
              heard.push_back(name + std::to_string(std::any_cast<int>(payload)));
            },
            std::move(filter), order};
  }

  static Listener throwing(const std::string& name) {
    return {name, [](const std::any&) { throw std::domain_error("no luck"); }};
  }

  std::vector<std::string> heard;
  Events events;
  Event& tick = events["tick"];
};

TEST_F(Listeners, RunByOrderAndThenAsAdded) {
  tick.listen(noting("b"));
  tick.listen(noting("d", {}, 1));
  tick.listen(noting("c"));
  tick.listen(noting("a", {}, -1));
  tick.emit(1);
  EXPECT_THAT(heard, ElementsAre("a1", "b1", "c1", "d1"));
}

TEST_F(Listeners, AreFiltered) {
  tick.listen(noting("every", every(2)));
  tick.listen(noting("once", once(3)));
  for (int i = 1; i <= 6; ++i) tick.emit(i);
  EXPECT_THAT(heard, ElementsAre("every2", "once3", "every4", "every6"));
  EXPECT_EQ(tick.emissions(), 6);
  EXPECT_ERROR(every(0), invalid_argument, "from 1");
}

TEST_F(Listeners, MayChangeTheListFromInside) {
  const auto id = tick.listen(noting("old", {}, 1));
  tick.listen({"swap",
               [&](const std::any&) {
                 tick.remove(id);
                 tick.listen(noting("new"));
               },
               once(1)});
  tick.emit(1);
  tick.emit(2);
  EXPECT_THAT(heard, ElementsAre("old1", "new2"));
}

TEST_F(Listeners, ThatThrowAreNamed) {
  tick.listen(throwing("clumsy"));
  tick.listen(noting("later"));
  EXPECT_ERROR(tick.emit(1), failed, R"("clumsy" of "tick")", "no luck");
  EXPECT_ERROR(tick.emit_to_all(2), failed, "clumsy");
  EXPECT_THAT(heard, ElementsAre("later2"));
}

TEST_F(Listeners, GoOnFromARestoredState) {
  tick.listen(noting("third", every(3)));
  tick.emit(1);
  tick.emit(2);
  Events restored;
  restored["tick"].listen(noting("third", every(3)));
  restored.restore(events.save());
  restored["tick"].emit(3);
  EXPECT_THAT(heard, ElementsAre("third3"));
  EXPECT_EQ(restored["tick"].emissions(), 3);
}

}  // namespace
}  // namespace lockstep::test
