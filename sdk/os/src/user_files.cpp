#include <fmt/format.h>
#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/stringbuffer.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>

#include <lockstep/os/text.hpp>
#include <lockstep/os/user_files.hpp>

namespace lockstep::os {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMostBytes = std::size_t{1} << 20U;

std::string as_utf8(std::string bytes) {
  const std::size_t size = bytes.size();
  bytes.resize(std::max<std::size_t>(size, 4));  // RapidJSON finds the encoding from so many.
  rapidjson::MemoryStream raw(&bytes.front(), bytes.size());
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> from(raw);
  rapidjson::StringBuffer to;
  using Transcoder = rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>>;
  // UTF-8 is taken unchecked, since a comment may be in any code page.
  while (from.GetType() == rapidjson::kUTF8 && from.Peek() != 0)
    to.Put(static_cast<char>(from.Take()));
  while (from.Peek() != 0 && Transcoder::Transcode(from, to)) continue;
  if (raw.Tell() < size) throw std::invalid_argument("it is neither UTF-8 nor UTF-16");
  return {to.GetString(), to.GetSize()};
}

}  // namespace

fs::path user_config_file(bool as_default) {
  fs::path folder = variable("XDG_CONFIG_HOME");
  if (!folder.is_absolute()) folder = fs::path(variable("HOME")) / ".config";
  if (!folder.is_absolute()) return {};

  // An environment may be named by its path. Percent-encoding keeps all names apart.
  std::string conda = as_default ? "" : trimmed(variable("CONDA_DEFAULT_ENV"));
  while (conda.size() > 1 && conda.ends_with('/')) conda.pop_back();
  std::string name;
  for (const char letter : conda)
    name += letter == '/' ? "%2F" : letter == '%' ? "%25" : std::string(1, letter);
  constexpr std::size_t kLongest = 240;  // Within a file name's 255 bytes.
  if (name.size() > kLongest) {
    std::uint64_t hash = 0xCBF29CE484222325;  // FNV-1a.
    for (const char letter : name)
      hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001B3;
    name = fmt::format("{:016x}{}", hash, name.substr(name.size() - kLongest + 16));
  }
  return folder / "lockstep/envs" / ((name.empty() ? "default" : name) + ".json");
}

std::optional<std::string> read_text(const fs::path& file) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream(std::fopen(file.c_str(), "rbe"),
                                                               std::fclose);
  if (!stream && (errno == ENOENT || errno == ENOTDIR)) return std::nullopt;
  if (!stream) throw std::invalid_argument(std::strerror(errno));
  std::string bytes;
  std::array<char, 4096> chunk{};
  while (std::feof(stream.get()) == 0 && std::ferror(stream.get()) == 0 &&
         bytes.size() <= kMostBytes) {
    bytes.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), stream.get()));
  }
  if (std::ferror(stream.get()) != 0) throw std::invalid_argument(std::strerror(errno));
  if (bytes.size() > kMostBytes) throw std::invalid_argument("it is larger than 1 MiB");
  return as_utf8(std::move(bytes));
}

}  // namespace lockstep::os
