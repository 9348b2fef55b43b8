// The files of one checkpoint. docs/checkpoints.md describes them.
#pragma once

#include <lockstep/checkpoints.hpp>

#include "states/host_copy.hpp"

namespace lockstep::detail {

inline constexpr const char* kTensorFile = "tensors.safetensors";
inline constexpr const char* kBaseFile = "base.safetensors";

struct TensorFile {
  std::uint64_t bytes = 0;
  std::string crc32;
};

// Each of these syncs what it writes. The JSON comes last, in the folder `info.path`.
TensorFile write_tensor_file(const std::filesystem::path& path, const NamedTensors& tensors);
TensorFile write_tensor_file(const std::filesystem::path& path, const HostTensors& tensors);
void write_json(const CheckpointInfo& info, Json state, const TensorFile& tensors,
                const std::optional<TensorFile>& base);

// Whether the files are there, whatever they hold.
[[nodiscard]] bool is_checkpoint(const std::filesystem::path& path);

// Like load_checkpoint, this throws ErrorCode::bad_file for one that is damaged, and
// ErrorCode::unsupported for one of a later format.
[[nodiscard]] CheckpointInfo read_checkpoint_info(const std::filesystem::path& path);

}  // namespace lockstep::detail
