#include "checkpoints/checkpoint_format.hpp"

#include <zlib.h>

#include "files/atomic_file.hpp"
#include "files/input_file.hpp"
#include "states/tensor_file.hpp"

namespace lockstep {
namespace detail {
namespace {

namespace fs = std::filesystem;

constexpr int kFormat = 1;
constexpr const char* kJsonFile = "state.json";
constexpr const char* kTensorFile = "tensors.safetensors";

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
std::string first_line(std::string_view rest) {
  return fmt::format("{{\"crc32\": \"{}\",\n",
                     Checksum().add(std::as_bytes(std::span(rest))).text());
}

[[noreturn]] void damaged(const fs::path& file, std::string_view cause) {
  throw Error(ErrorCode::bad_file, fmt::format("cannot read {}: {}", file.string(), cause));
}

Json read_json(const fs::path& path) {
  const InputFile file(path / kJsonFile);
  std::string text(file.size(), '\0');
  file.read(std::as_writable_bytes(std::span(text)));
  if (!text.starts_with(first_line(std::string_view(text).substr(text.find('\n') + 1))))
    file.fail("its checksum does not match");
  Json json = parse_json(text);
  if (json.at("format") > kFormat) {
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
  }
}

}  // namespace

void write_checkpoint(const CheckpointInfo& info, const State& state) {
  NamedTensors tensors;
  Json json{{"format", kFormat}, {"step", info.step}, {"state", encode(state, tensors)}};
  if (info.score) json["score"] = encode(*info.score, tensors);

  AtomicFile tensor_file(info.path / kTensorFile);
  Checksum checksum;
  write_tensors(tensors, [&](std::span<const std::byte> bytes) {
    checksum.add(bytes);
    tensor_file.write(bytes);
  });
  tensor_file.commit();
  json["tensors_crc32"] = checksum.text();

  const std::string rest =
      json.dump(1).substr(2) + "\n";  // Without the line that opens the object.
  const std::string text = first_line(rest) + rest;
  AtomicFile json_file(info.path / kJsonFile);
  json_file.write(std::as_bytes(std::span(text)));
  json_file.commit();
}

CheckpointInfo read_checkpoint_info(const fs::path& path) {
  return with_json(path, [&](const Json& json) { return info_in(path, json); });
}

}  // namespace detail

Checkpoint load_checkpoint(const Runtime& runtime, const std::filesystem::path& path) {
  using namespace detail;  // NOLINT(google-build-using-namespace)
  return with_json(path, [&](const Json& json) {
    Checksum checksum;
    const NamedTensors tensors =
        read_tensors(runtime, path / kTensorFile, [&](auto bytes) { checksum.add(bytes); });
    if (json.at("tensors_crc32") != checksum.text())
      damaged(path / kTensorFile, "its checksum does not match");
    return Checkpoint{info_in(path, json), decode(json.at("state"), tensors)};
  });
}

}  // namespace lockstep
