#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <exception>
#include <vector>

#include <lockstep/detail/backend.hpp>
#include <lockstep/safetensors.hpp>

#include "atomic_file.hpp"
#include "checks.hpp"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::array<const char*, plugin::kTypeCount> kTypeNames{"F32", "F64", "F16", "BF16",
                                                                 "I32", "I64", "U8"};

using Entry = std::pair<std::string, Tensor>;

std::string header_of(std::span<const Entry> entries) {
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

void save_safetensors(const std::filesystem::path& path,
                      const std::map<std::string, Tensor>& tensors) {
  // The widest types go first, so that every tensor is aligned with no gap before it.
  std::vector<Entry> entries(tensors.begin(), tensors.end());
  std::ranges::stable_sort(entries, std::greater(),
                           [](const Entry& entry) { return size_of(entry.second.type()); });
  const std::string header = header_of(entries);
  const std::uint64_t header_size = header.size();
  for (const auto& [name, tensor] : entries) tensor.wait();

  detail::AtomicFile file(path);
  file.write(std::as_bytes(std::span(&header_size, 1)));
  file.write(std::as_bytes(std::span(header)));
  for (const auto& [name, tensor] : entries) {
    const Use use = reads(tensor.buffer());
    std::exception_ptr failure;  // The file's own, which is no instruction's fault.
    detail::await(tensor.runtime(), {&use, 1}, [&](const detail::Context& context) {
      try {
        file.write({context.bindings[0].host, context.bindings[0].size});
      } catch (...) {
        failure = std::current_exception();
      }
    });
    if (failure) std::rethrow_exception(failure);
  }
  file.commit();
}

void check_can_save(const std::filesystem::path& path) { const detail::AtomicFile unused(path); }

}  // namespace lockstep
