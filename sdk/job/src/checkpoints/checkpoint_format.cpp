#include "checkpoints/checkpoint_format.hpp"

#include <zlib.h>

#include "files/atomic_file.hpp"
#include "files/input_file.hpp"
#include "states/tensor_file.hpp"

namespace lockstep {
namespace detail {
namespace {

namespace fs = std::filesystem;

constexpr int kFormat = 2;  // One with no base file is written as 1.
constexpr std::uint64_t kMostJsonBytes = std::uint64_t{1} << 30U;
constexpr const char* kJsonFile = "state.json";

class Checksum {
 public:
  Checksum& add(std::span<const std::byte> bytes) {
    if (!bytes.empty())
      value_ = crc32_z(value_, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
    return *this;
  }
  [[nodiscard]] std::string text() const { return fmt::format("{:08x}", value_); }

 private:
  uLong value_ = 0;
};

// The JSON file's first line, which covers all the bytes after it.
std::string first_line(const Checksum& of_rest) {
  return fmt::format("{{\"crc32\": \"{}\",\n", of_rest.text());
}

[[noreturn]] void damaged(const fs::path& file, std::string_view cause) {
  throw Error(ErrorCode::bad_file, fmt::format("cannot read {}: {}", file.string(), cause));
}

// In pieces, so that a damaged file takes no memory.
void check_json(const fs::path& path) {
  const InputFile file(path);
  if (file.size() > kMostJsonBytes) file.fail("it is larger than 1 GiB");
  std::string head = first_line({});
  file.read(std::as_writable_bytes(std::span(head)));
  Checksum checksum;
  std::vector<std::byte> piece;
  for (std::uint64_t done = head.size(); done < file.size(); done += piece.size()) {
    piece.resize(std::min(kPieceBytes, file.size() - done));
    file.read(piece);
    checksum.add(piece);
    if (piece.back() == std::byte{0}) break;  // JSON has none, so the rest cannot mend it.
  }
  if (head != first_line(checksum)) file.fail("its checksum does not match");
}

Json read_json(const fs::path& path) {
  check_json(path / kJsonFile);
  const InputFile file(path / kJsonFile);
  std::string text(file.size(), '\0');
  file.read(std::as_writable_bytes(std::span(text)));
  Json json = parse_json(text);
  if (json.at("format").get<double>() > kFormat) {
    throw Error(
        ErrorCode::unsupported,
        fmt::format("{} has the format {}, and this Lockstep reads up to {}. Use a later one.",
                    path.string(), json["format"].dump(), kFormat));
  }
  return json;
}

CheckpointInfo info_in(const fs::path& path, const Json& json) {
  CheckpointInfo info{path, json.at("step")};
  if (json.contains("score")) info.score = decode(json["score"], {}).as<double>();
  return info;
}

// A file that has its checksum and still makes no sense was not written by Lockstep.
template <class Function>
auto with_json(const fs::path& path, const Function& function) {
  try {
    return function(read_json(path));
  } catch (const Json::exception& error) {
    damaged(path / kJsonFile, error.what());
  } catch (const std::logic_error& error) {
    damaged(path / kJsonFile, error.what());
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_argument) throw;
    damaged(path / kJsonFile, error.what());
  }
}

template <class Tensors>
TensorFile write_with_checksum(const fs::path& path, const Tensors& tensors) {
  AtomicFile file(path);
  Checksum checksum;
  std::uint64_t size = 0;
  write_tensors(tensors, [&](std::span<const std::byte> bytes) {
    checksum.add(bytes);
    file.write(bytes);
    size += bytes.size();
  });
  file.commit();
  return {size, checksum.text()};
}

// The JSON describes it under its stem.
NamedTensors read_with_checksum(const Runtime& runtime, const fs::path& file, const Json& json) {
  const std::string stem = file.stem();
  const std::uint64_t size = InputFile(file).size();
  if (const std::uint64_t saved = json.value(stem + "_bytes", size); size != saved)
    damaged(file, fmt::format("it has {} bytes, but had {}", size, saved));
  Checksum checksum;
  NamedTensors tensors = read_tensors(runtime, file, [&](auto bytes) { checksum.add(bytes); });
  if (json.at(stem + "_crc32") != checksum.text()) damaged(file, "its checksum does not match");
  return tensors;
}

}  // namespace

TensorFile write_tensor_file(const fs::path& path, const NamedTensors& tensors) {
  return write_with_checksum(path, tensors);
}

TensorFile write_tensor_file(const fs::path& path, const HostTensors& tensors) {
  return write_with_checksum(path, tensors);
}

void write_json(const CheckpointInfo& info, Json state, const TensorFile& tensors,
                const std::optional<TensorFile>& base) {
  Json json{{"format", base ? kFormat : 1},
            {"step", info.step},
            {"state", std::move(state)},
            {"tensors_bytes", tensors.bytes},
            {"tensors_crc32", tensors.crc32}};
  if (base) json.update({{"base_bytes", base->bytes}, {"base_crc32", base->crc32}});
  if (NamedTensors none; info.score) json["score"] = encode(*info.score, none);

  const std::string rest =
      json.dump(1).substr(2) + "\n";  // Without the line that opens the object.
  const std::string text = first_line(Checksum().add(std::as_bytes(std::span(rest)))) + rest;
  if (text.size() > kMostJsonBytes) {
    throw Error(ErrorCode::invalid_argument,
                "the state takes more than 1 GiB as JSON. Keep long lists in tensors.");
  }
  AtomicFile json_file(info.path / kJsonFile);
  json_file.write(std::as_bytes(std::span(text)));
  json_file.commit();
}

bool is_checkpoint(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path / kJsonFile, ignored) && fs::exists(path / kTensorFile, ignored);
}

CheckpointInfo read_checkpoint_info(const fs::path& path) {
  return with_json(path, [&](const Json& json) { return info_in(path, json); });
}

}  // namespace detail

Checkpoint load_checkpoint(const Runtime& runtime, const std::filesystem::path& path) {
  using namespace detail;  // NOLINT(google-build-using-namespace)
  return with_json(path, [&](const Json& json) {
    NamedTensors tensors = read_with_checksum(runtime, path / kTensorFile, json);
    if (json.contains("base_crc32"))
      tensors.merge(read_with_checksum(runtime, path / kBaseFile, json));
    return Checkpoint{info_in(path, json), decode(json.at("state"), tensors)};
  });
}

}  // namespace lockstep
