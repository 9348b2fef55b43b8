#include "support/ranks.hpp"
#include "support/values.hpp"

namespace lockstep::test {
namespace {

using States = WithEnv;

TEST_F(States, AreBuiltAndReadLikeJson) {
  State state = State::from_json(
      R"({"big": 18446744073709551615, "list": [1, 2.5, null], "$text": "a \"b\""})");
  state["solver"]["done"] = true;
  state["list"].push_back("x");
  EXPECT_EQ(
      state.json(),
      R"({"$text":"a \"b\"","big":18446744073709551615,"list":[1,2.5,null,"x"],"solver":{"done":true}})");
  EXPECT_EQ(state.at("big").as<std::uint64_t>(), ~std::uint64_t{0});
  EXPECT_EQ(state.at("list").as<State::List>()[0].as<double>(), 1);
  EXPECT_ERROR(state.at("big").as<int>(), invalid_argument, "18446744073709551615 does not fit");
  EXPECT_ERROR(state.at("list").as<std::string>(), invalid_argument, "holds a list, and not text");
  EXPECT_ERROR(state.at("lost"), invalid_argument, "\"lost\"", "big, list, solver");
  EXPECT_ERROR(State::from_json("{"), invalid_argument, "line 1");
  EXPECT_ERROR((State{{"x", ones(env, {1})}}.json()), invalid_argument, "\"x\" is a tensor");
}

TEST_F(States, MoveToAnotherBackendAsACopy) {
  const Env other({.backend = "deferred", .plugin_path = BUILD_FOLDER "/tests/plugins"});
  const Tensor x = make({1, 2}, Type::bf16);
  const State there = State{{"outer", State::List{3, State{{"x", x}}}}}.to(other);
  const State beside = State(x).to(env);
  fill(x, 0);
  const Tensor moved = there.at("outer").as<State::List>()[1].at("x").as<Tensor>();
  EXPECT_TRUE(moved.runtime() == other);
  EXPECT_EQ(values_in(moved), (Doubles{1, 2}));
  EXPECT_EQ(values_in(beside.as<Tensor>()), (Doubles{1, 2}));
}

TEST(Seeding, TakesTheArgumentThenTheSettingAndElseDrawsOneForAllRanks) {
  const auto rank = [] {
    Env env;
    const Communicator world = join(env);
    const auto differs = [&](std::uint64_t value) {
      const auto all = world.all_gather(tensor(env, Indices{static_cast<std::int64_t>(value)}))
                           .to_vector<std::int64_t>();
      return all[0] != all[1];
    };
    const std::uint64_t drawn = seed_everything(world, {}, true);
    EXPECT_FALSE(differs(drawn));
    EXPECT_EQ(env.settings().seed, drawn);
    EXPECT_TRUE(differs(env.random().next()));
    EXPECT_NE(seed_everything(world), drawn);
    EXPECT_EQ(seed_everything(world, ~std::uint64_t{0}), ~std::uint64_t{0});
    EXPECT_FALSE(differs(env.random().next()));
    EXPECT_ERROR(seed_everything(world, world.rank()), invalid_setting, "disagree on seed");
    Env with_setting({.seed = 0});
    EXPECT_EQ(seed_everything(join(with_setting)), 0);
    with_setting.close();
    env.close();
  };
  const Outcome outcome = on_ranks(2, rank);
  EXPECT_STATUS(outcome, 0);
  EXPECT_TRUE(has_all(outcome.err, {"rank 0: drew the seed"}));
}

}  // namespace
}  // namespace lockstep::test
