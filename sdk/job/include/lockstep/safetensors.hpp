// Reads and writes tensors in the safetensors format.
//
// Thread safety: any thread may call these, but not inside an instruction, since they wait.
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

// Types that no tensor has are widened: BOOL to u8; I8, I16 and U16 to i32; U32 and U64 to i64;
// F8_E4M3 and F8_E5M2 to f16. A file that is not valid is ErrorCode::bad_file.
[[nodiscard]] std::map<std::string, Tensor> load_safetensors(const Runtime& runtime,
                                                             const std::filesystem::path& path);

// Throws now what would keep a later save from starting, such as a folder that does not exist.
void check_can_save(const std::filesystem::path& path);

}  // namespace lockstep
