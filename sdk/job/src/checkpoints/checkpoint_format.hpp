// The two files of one checkpoint. docs/checkpoints.md describes them.
#pragma once

#include <lockstep/checkpoints.hpp>

namespace lockstep::detail {

// Into `info.path`, which is an empty folder. All is synced when this returns.
void write_checkpoint(const CheckpointInfo& info, const State& state);

// Like load_checkpoint, this throws ErrorCode::bad_file for one that is damaged, and
// ErrorCode::unsupported for one of a later format.
[[nodiscard]] CheckpointInfo read_checkpoint_info(const std::filesystem::path& path);

}  // namespace lockstep::detail
