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

struct Layout {
  const std::string* name;
  Type type;
  Shape shape;
};

std::string header_of(std::span<const Layout> entries) {
  auto header = nlohmann::json::object();
  std::size_t offset = 0;
  for (const auto& [key, type, shape] : entries) {
    const std::string& name = *key;
    const std::size_t bytes = shape.elements() * size_of(type);
    if (name == "__metadata__")
      detail::refuse("save_safetensors", "the format reserves the name {}", name);
    const auto sizes = shape.sizes();
    header[name] = {{"dtype", kTypeNames.at(static_cast<std::size_t>(type))},
                    {"shape", std::vector(sizes.begin(), sizes.end())},
                    {"data_offsets", {offset, offset + bytes}}};
    offset += bytes;
  }
  try {
    std::string text = header.dump();
    text.resize((text.size() + 7) / 8 * 8, ' ');
    return text;
  } catch (const nlohmann::json::type_error& error) {
    detail::refuse("save_safetensors", "a tensor's name is not UTF-8: {}", error.what());
  }
}

// Sorts the entries into the order in which their bytes must follow.
void write_header(std::vector<Layout>& entries, const detail::ByteSink& sink) {
  // The widest types go first, so that every tensor is aligned with no gap before it.
  std::ranges::stable_sort(entries, std::greater(),
                           [](const Layout& entry) { return size_of(entry.type); });
  const std::string header = header_of(entries);
  const std::uint64_t header_size = header.size();
  if (header_size > detail::kMostHeaderBytes)
    detail::refuse("save_safetensors", "the names of {} tensors need a header of more than 100 MB",
                   entries.size());
  sink(std::as_bytes(std::span(&header_size, 1)));
  sink(std::as_bytes(std::span(header)));
}

}  // namespace

void detail::write_tensors(const NamedTensors& tensors, const ByteSink& sink) {
  std::vector<Layout> entries;
  for (const auto& [name, tensor] : tensors) {
    tensor.wait();
    entries.push_back({&name, tensor.type(), tensor.shape()});
  }
  write_header(entries, sink);
  for (const Layout& entry : entries) read_in_pieces(tensors.at(*entry.name).buffer(), sink);
}

void detail::write_tensors(const HostTensors& tensors, const ByteSink& sink) {
  std::vector<Layout> entries;
  for (const auto& [name, tensor] : tensors) entries.push_back({&name, tensor.type, tensor.shape});
  write_header(entries, sink);
  for (const Layout& entry : entries) {
    const std::span<const std::byte> bytes = tensors.at(*entry.name).bytes;
    for (std::size_t done = 0; done < bytes.size(); done += kPieceBytes)
      sink(bytes.subspan(done, std::min(kPieceBytes, bytes.size() - done)));
  }
}

void save_safetensors(const std::filesystem::path& path,
                      const std::map<std::string, Tensor>& tensors) {
  detail::AtomicFile file(path);
  detail::write_tensors(tensors, [&](std::span<const std::byte> bytes) { file.write(bytes); });
  file.commit();
}

void check_can_save(const std::filesystem::path& path) { const detail::AtomicFile unused(path); }

}  // namespace lockstep
