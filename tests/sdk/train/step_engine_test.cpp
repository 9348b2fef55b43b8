#include <set>

#include <lockstep/detail/step_engine.hpp>

#include "sdk/train/jobs.hpp"

namespace lockstep::test {
namespace {

using detail::StepEngine;
using Floats = std::vector<float>;

// Neighbours level by level, with an odd one carried up.
Floats tree_sum(std::vector<Floats> level) {
  while (level.size() > 1) {
    std::vector<Floats> next;
    for (std::size_t i = 0; i < level.size(); i += 2) {
      next.push_back(level[i]);
      if (i + 1 < level.size())
        std::ranges::transform(level[i], level[i + 1], next.back().begin(), std::plus());
    }
    level = std::move(next);
  }
  return level[0];
}

std::shared_ptr<detail::ControlChannel> control_of(const Communicator& world) {
  return std::make_shared<detail::ControlChannel>(world,
                                                  detail::ControlChannel::Order::with_collectives);
}

void sum_random_shards(const std::shared_ptr<detail::ControlChannel>& control, unsigned seed) {
  const Communicator& world = control->world();
  std::mt19937 random(seed);
  const int shards = world.size() * (seed % 2 == 0 ? 1 << (random() % 4) : 1) +
                     (seed % 2 == 0 ? 0 : static_cast<int>(random() % 14));
  const std::vector<detail::ParameterLayout> layout{
      {"a", {3}, Type::f32}, {"b", {400}, Type::bf16}, {"c", {0}, Type::f32}, {"d", {}, Type::f32}};
  StepEngine engine(control, layout, {shards, random() % 2 == 0, 512});
  const Range held = world.shards_held(shards);
  for (int repetition = 0; repetition < 2; ++repetition) {
    std::vector<std::vector<Floats>> terms(layout.size());
    engine.begin();
    for (int shard = 0; shard < shards; ++shard) {
      const bool is_absent = random() % 4 == 0;
      for (std::size_t i = 0; i < layout.size(); ++i) {
        const Doubles values = noise(layout[i].shape.elements(), static_cast<unsigned>(random()));
        terms[i].emplace_back(values.begin(), values.end());
        if (is_absent || i == 3) std::ranges::fill(terms[i].back(), -0.0F);
      }
      if (is_absent || shard < held.begin || shard >= held.end) continue;
      const auto [partial, adds] = engine.open(shard);
      for (std::size_t i = 0; i < layout.size(); ++i) {
        const Tensor& place = engine.gradient(partial, i);
        const Tensor term = tensor(world.runtime(), terms[i].back(), layout[i].shape);
        adds ? add(place, term, into(place)) : copy(term, into(place));
      }
    }
    engine.send((random() + world.rank()) % 3);
    if (world.rank() == world.size() - 1) engine.note_gradient(repetition);
    const detail::Requests all =
        engine.finish({.suspend = world.rank() == repetition % world.size()});
    EXPECT_TRUE(all.suspend && !all.stop && !engine.is_weighted());
    EXPECT_TRUE(engine.has_gradient(repetition) && !engine.has_gradient(1 - repetition));
    for (std::size_t i = 0; i < layout.size(); ++i) {
      const Floats found = engine.gradient(engine.result(), i).to_vector();
      const Floats right = tree_sum(terms[i]);
      EXPECT_TRUE(
          std::ranges::equal(std::as_bytes(std::span(found)), std::as_bytes(std::span(right))))
          << "seed " << seed << ", " << shards << " shards, parameter " << i;
    }
  }
}

class EngineOnRanks : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Of, EngineOnRanks, testing::Values(1, 2, 3));

TEST_P(EngineOnRanks, GivesTheBitsOfTheFixedTreeWhateverIsAbsentOrAddedInPlace) {
  const auto rank = [] {
    Env env;
    const auto control = control_of(join(env));
    for (unsigned seed = 0; seed < 16; ++seed) sum_random_shards(control, seed);
    env.close();
  };
  EXPECT_STATUS(on_ranks(GetParam(), rank), 0);
}

TEST(Engine, KeepsALogarithmicNumberOfPartialSums) {
  Job job;
  for (const auto& [adds_in_place, most] : {std::pair(false, 7U), std::pair(true, 6U)}) {
    StepEngine engine(control_of(job.world), {{"x", {1}, Type::f32}}, {64, adds_in_place});
    std::set<int> partials;
    engine.begin();
    for (int shard = 0; shard < 64; ++shard) partials.insert(engine.open(shard).partial);
    EXPECT_EQ(partials.size(), most);
    EXPECT_ERROR(engine.open(63), invalid_argument, "shard 63");
  }
}

TEST(EngineOnTwoRanks, SumsABucketBeforeTheRestIsThere) {
  const auto rank = [] {
    Job job;
    StepEngine engine(control_of(job.world), {{"early", {64}, Type::f32}, {"x", {64}, Type::f32}},
                      {2, true, 256});
    engine.begin();
    const int partial = engine.open(own_rank()).partial;
    fill(engine.gradient(partial, 0), 1 + own_rank());
    engine.send(1);
    EXPECT_EQ(values_in(engine.gradient(partial, 0)), Doubles(64, 3));
    fill(engine.gradient(partial, 1), 2);
    std::ignore = engine.finish({});
    EXPECT_EQ(values_in(engine.gradient(engine.result(), 1)), Doubles(64, 4));
    job.env.close();
  };
  EXPECT_STATUS(on_ranks(2, rank), 0);
}

}  // namespace
}  // namespace lockstep::test
