// How much memory this process can touch before Linux kills it.
#pragma once

#include <cstdint>

namespace lockstep::cpu {

// The host's memory, or the tightest limit of the process's control groups, plus the swap space.
[[nodiscard]] std::uint64_t memory_limit();

}  // namespace lockstep::cpu
