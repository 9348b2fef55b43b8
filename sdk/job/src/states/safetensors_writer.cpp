#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <exception>
#include <vector>

#include <lockstep/detail/backend.hpp>
#include <lockstep/safetensors.hpp>

#include "checks.hpp"
#include "files/atomic_file.hpp"
#include "states/tensor_file.hpp"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::array<const char*, plugin::kTypeCount> kTypeNames{"F32", "F64", "F16", "BF16",
                                                                 "I32", "I64", "U8"};

using NamedTensor = std::pair<std::string, Tensor>;

std::string header_of(std::span<const NamedTensor> entries) {
  auto header = nlohmann::json::object();
  std::size_t offset = 0;
  for (const auto& [name, tensor] : entries) {
    if (name == "__metadata__")
      detail::refuse("save_safetensors", "the format reserves the name {}", name);
    const auto sizes = tensor.shape().sizes();
    header[name] = {{"dtype", kTypeNames.at(static_cast<std::size_t>(tensor.type()))},
                    {"shape", std::vector(sizes.begin(), sizes.end())},
                    {"data_offsets", {offset, offset + tensor.buffer().size()}}};
    offset += tensor.buffer().size();
  }
  try {
    std::string text = header.dump();
    text.resize((text.size() + 7) / 8 * 8, ' ');
    return text;
  } catch (const nlohmann::json::type_error& error) {
    detail::refuse("save_safetensors", "a tensor's name is not UTF-8: {}", error.what());
  }
}

}  // namespace

void detail::write_tensors(const NamedTensors& tensors, const ByteSink& sink) {
  // The widest types go first, so that every tensor is aligned with no gap before it.
  std::vector<NamedTensor> entries(tensors.begin(), tensors.end());
  std::ranges::stable_sort(entries, std::greater(),
                           [](const NamedTensor& entry) { return size_of(entry.second.type()); });
  const std::string header = header_of(entries);
  const std::uint64_t header_size = header.size();
  for (const auto& [name, tensor] : entries) tensor.wait();

  sink(std::as_bytes(std::span(&header_size, 1)));
  sink(std::as_bytes(std::span(header)));
  for (const auto& [name, tensor] : entries) read_in_pieces(tensor.buffer(), sink);
}

void save_safetensors(const std::filesystem::path& path,
                      const std::map<std::string, Tensor>& tensors) {
  detail::AtomicFile file(path);
  detail::write_tensors(tensors, [&](std::span<const std::byte> bytes) { file.write(bytes); });
  file.commit();
}

void check_can_save(const std::filesystem::path& path) { const detail::AtomicFile unused(path); }

}  // namespace lockstep
