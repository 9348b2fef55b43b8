#include <fmt/format.h>

#include <random>

#include <lockstep/detail/backend.hpp>
#include <lockstep/detail/sharing.hpp>
#include <lockstep/detail/transaction.hpp>
#include <lockstep/seeding.hpp>

namespace lockstep {

std::uint64_t seed_everything(const Communicator& world, std::optional<std::uint64_t> seed,
                              bool per_rank) {
  const Runtime& runtime = world.runtime();
  if (!seed) seed = detail::seeding_of(runtime).setting;
  detail::check_agreement(
      world, {{"whether there is a seed", seed.has_value()}, {"seed", seed.value_or(0)}});
  const auto draw = [&]() -> State {
    std::random_device entropy;
    const auto drawn = std::uniform_int_distribution<std::uint64_t>()(entropy);
    runtime.log(LogLevel::info,
                fmt::format("drew the seed {0}. To repeat this job, set LOCKSTEP_SEED={0}", drawn));
    return drawn;
  };
  // The launcher gives a replacement the seed that was drawn, unless a later one has overruled it.
  if (!seed && detail::is_replacement(world)) seed = 0;
  const std::uint64_t chosen = seed ? *seed : detail::on_rank_zero(world, draw).as<std::uint64_t>();
  detail::reseed(runtime, chosen, !seed, per_rank);
  return chosen;
}

}  // namespace lockstep
