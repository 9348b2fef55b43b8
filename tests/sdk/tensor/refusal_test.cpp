#include "support/values.hpp"

namespace lockstep::test {
namespace {

class Refusal : public WithEnv {
 protected:
  // A refusal has submitted nothing, and has changed nothing.
  void TearDown() override {
    EXPECT_NO_THROW(env.wait());
    EXPECT_EQ(values_in(x), Doubles(6, 1));
  }

  const Tensor x = ones(env, {2, 3});
  const Tensor other = ones(env, {4, 5});
};

TEST_F(Refusal, OfAWrongShapeGivesBothShapes) {
  const auto refuses = [](const std::function<void()>& call) {
    return throws(call, ErrorCode::invalid_argument, {"[2, 3]", "[4, 5]"});
  };
  RandomStream random(0, "test");
  EXPECT_TRUE(refuses([&] { add(x, other); }));
  EXPECT_TRUE(refuses([&] { divide(other, other, into(x)); }));
  EXPECT_TRUE(refuses([&] { matmul(x, other); }));
  EXPECT_TRUE(refuses([&] { add_bias(x, other); }));
  EXPECT_TRUE(refuses([&] { relu_backward(x, other); }));
  EXPECT_TRUE(refuses([&] { softmax_cross_entropy(x, other); }));
  EXPECT_TRUE(refuses([&] { gather_rows(x, other); }));
  EXPECT_TRUE(refuses([&] { copy(other, into(x)); }));
  EXPECT_TRUE(refuses([&] { dropout(other, 0.5, random, into(x)); }));
  EXPECT_TRUE(refuses([&] { sgd_step(x, x, other, {}); }));
  EXPECT_TRUE(refuses([&] { adamw_step(x, x, other, x, 1, {}); }));
  EXPECT_TRUE(refuses([&] { static_cast<void>(x.reshape({4, 5})); }));
}

TEST_F(Refusal, OfAWrongTypeGivesTheTypes) {
  EXPECT_ERROR(add(x, cast(x, Type::f64)), invalid_argument, "f32[2, 3]", "f64[2, 3]");
  EXPECT_ERROR(relu(cast(x, Type::bf16)), unsupported, "\"lks.relu\" for bf16", "f32 or f64",
               "bf16[2, 3]", env.settings().backend);
  const Tensor doubles = ones(env, {2, 2}, Type::f64);
  EXPECT_ERROR(matmul(doubles, doubles), unsupported, "matmul", "f64[2, 2]");
  EXPECT_ERROR(x.to_vector<double>(), invalid_argument, "f32[2, 3]", "f64");
  EXPECT_ERROR(reads<std::int32_t>(x), invalid_argument, "f32[2, 3]", "i32");
}

TEST_F(Refusal, OfATensorOfAnotherEnvGivesBoth) {
  const Env second;
  EXPECT_ERROR(matmul(x, ones(second, {3, 4})), invalid_argument, "[3, 4]", "two different Envs");
  EXPECT_ERROR(copy(ones(second, {2, 3}), into(x)), invalid_argument, "two different Envs");
}

TEST_F(Refusal, OfAnOutputThatOverlapsAnInput) {
  const Tensor flat = x.reshape({6});
  EXPECT_ERROR(scale(flat.slice(0, 4), 2, into(flat.slice(1, 5))), invalid_argument, "overlap");
  const Tensor square = flat.slice(0, 4).reshape({2, 2});
  EXPECT_ERROR(matmul(square, square, Transpose::none, into(square)), invalid_argument, "overlap");
  EXPECT_ERROR(sgd_step(x, x, x, {}), invalid_argument, "overlap");
}

TEST_F(Refusal, OfAPlaceThatIsNotThere) {
  EXPECT_ERROR(x.slice(1, 3), invalid_argument, "f32[2, 3]", "1 up to 3");
  EXPECT_ERROR(x[-1], invalid_argument, "no row -1");
  EXPECT_ERROR(sum(x, 2), invalid_argument, "[2, 3]", "no axis 2");
  EXPECT_ERROR(x.item(), invalid_argument, "exactly one");
  EXPECT_ERROR(max(x.slice(0, 0)), invalid_argument, "[0, 3]");
  EXPECT_ERROR(tensor(env, Doubles(5), {2, 3}), invalid_argument, "5 values", "[2, 3]");
  EXPECT_ERROR(relu(Tensor()), invalid_argument, "refers to nothing");
}

TEST_F(Refusal, OfANumberOutOfRangeLeavesTheStreamAsItWas) {
  const RandomPosition before = env.random().position();
  EXPECT_ERROR(uniform(env, {3}, 2, 1), invalid_argument, "high is 1");
  EXPECT_ERROR(normal(env, {3}, 0, -1), invalid_argument, "deviation is -1");
  EXPECT_ERROR(dropout(x, NAN, env.random()), invalid_argument, "probability is nan");
  EXPECT_ERROR(fill_uniform(cast(x, Type::u8), env.random()), unsupported, "u8[2, 3]");
  EXPECT_EQ(env.random().position(), before);
  EXPECT_ERROR(sgd_step(x, copy(x), copy(x), {.rate = -1}), invalid_argument, "rate is -1");
  EXPECT_ERROR(adamw_step(x, copy(x), copy(x), copy(x), 0, {}), invalid_argument, "step is 0");
}

TEST_F(Refusal, OfASizeThatOverflowsOrDoesNotFit) {
  constexpr std::int64_t kHuge = std::int64_t{1} << 31;
  EXPECT_ERROR(Shape({2, -1}), invalid_argument, "negative");
  EXPECT_ERROR(Shape({kHuge, kHuge, kHuge}), invalid_argument, "overflows");
  EXPECT_ERROR(zeros(env, {kHuge, kHuge}), out_of_memory, "overflows");
  EXPECT_ERROR(zeros(env, {kHuge, 1 << 20}), out_of_memory, "cannot allocate");
  EXPECT_ERROR(matmul(empty(env, {kHuge, 0}), empty(env, {0, kHuge})), out_of_memory, "overflows");
}

TEST_F(Refusal, OfAnOperationByNameThatIsUnknownOrCalledWrongly) {
  const Operation nothing(env, "lks.nothing");
  EXPECT_FALSE(nothing.supports(Type::f32));
  EXPECT_ERROR(nothing(Type::f32, {x}), unsupported, "no operation \"lks.nothing\" for f32",
               env.settings().backend);
  const Operation times(env, "lks.scale");
  const Tensor y = empty(env, {2, 3});
  EXPECT_ERROR(times(Type::f32, {y, x, 6, 2}), invalid_argument, "real factor");
  times(Type::f32, {y, x, 6, 2.0});
  EXPECT_EQ(values_in(y), Doubles(6, 2));
}

}  // namespace
}  // namespace lockstep::test
