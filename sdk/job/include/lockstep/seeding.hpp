// One seed for a whole job.
//
// Thread safety: no other thread may be using the Env meanwhile.
#pragma once

#include <cstdint>
#include <optional>

#include <lockstep/communicator.hpp>

namespace lockstep {

// Sets the Env's seed, restarts its default stream, and returns the seed. All ranks call it
// together, before they make a model.
//
// Without `seed`, the `seed` setting is used. Without that, rank 0 draws one and logs it, and a
// trainer that resumes takes its checkpoint's instead. `per_rank` gives each rank a default stream
// of its own, which no trainer draws on.
std::uint64_t seed_everything(const Communicator& world, std::optional<std::uint64_t> seed = {},
                              bool per_rank = false);

}  // namespace lockstep
