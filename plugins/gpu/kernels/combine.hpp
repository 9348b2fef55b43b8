// The arithmetic of the collectives that follow the shard tree.
#pragma once

#include <cstddef>
#include <span>

#include <lockstep/collectives/tree_layout.hpp>

#include "stream.hpp"

namespace lockstep::gpu {

using collectives::Term;

inline constexpr std::size_t kMostTerms = 8;

// One launch. The terms are in order and make up one subtree. `out` may be one of them.
void combine(Stream& stream, lks_type type, int reduction, std::byte* out,
             std::span<const Term> terms, std::size_t bytes);

}  // namespace lockstep::gpu
