// Moves bytes between the host and a device whose memory the host cannot address.
#pragma once

#include <lockstep/detail/task.hpp>
#include <lockstep/runtime.hpp>

#include "memory/allocation.hpp"

namespace lockstep::detail {

// Allocates, and if memory has run out, waits for pending instructions to give theirs back.
[[nodiscard]] Buffer allocate(const Runtime& runtime, MemoryKind kind, std::size_t bytes);

// Throws unless the buffer exists and belongs to this Env.
void check_owner(const Runtime& runtime, std::string_view instruction, const Buffer& buffer);

// Gives a host instruction staged copies of the device memory that it uses, and hands it to `run`,
// which submits or awaits it.
void run_staged(const Runtime& runtime, const Instruction& instruction,
                const std::function<void(const Instruction&)>& run);

}  // namespace lockstep::detail
