// How much memory this process can still get.
#pragma once

#include <cstdint>
#include <filesystem>

namespace lockstep::os {

// In bytes: the least that the host, the control group or an ancestor has left. Cached files count
// as free.
[[nodiscard]] std::uint64_t available_memory(const std::filesystem::path& root = "/");

}  // namespace lockstep::os
