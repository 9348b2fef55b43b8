// Writes tensors in the safetensors format.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <lockstep/tensor.hpp>

namespace lockstep {

// Waits for the tensors and writes them. The file appears whole and synced to disk, or an earlier
// one stays as it was. Equal tensors give an identical file. Only one rank should call this.
void save_safetensors(const std::filesystem::path& path,
                      const std::map<std::string, Tensor>& tensors);

// Throws now what would keep a later save from starting, such as a folder that does not exist.
void check_can_save(const std::filesystem::path& path);

}  // namespace lockstep
