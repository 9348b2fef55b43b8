// The bytes of a safetensors file.
#pragma once

#include <filesystem>

#include "states/host_copy.hpp"
#include "states/pieces.hpp"
#include "states/state_codec.hpp"

namespace lockstep::detail {

inline constexpr std::uint64_t kMostHeaderBytes = 100'000'000;

// Waits for all the tensors before the sink gets its first byte.
void write_tensors(const NamedTensors& tensors, const ByteSink& sink);
void write_tensors(const HostTensors& tensors, const ByteSink& sink);

// `witness` sees every byte of the file, in order.
[[nodiscard]] NamedTensors read_tensors(const Runtime& runtime, const std::filesystem::path& path,
                                        const ByteSink& witness);

}  // namespace lockstep::detail
