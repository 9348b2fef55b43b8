#include "config_file.hpp"

#include <fmt/format.h>
#include <iconv.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <set>

#include <lockstep/detail/setup.hpp>
#include <lockstep/error.hpp>

#include "config.hpp"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::size_t kMostBytes = std::size_t{1} << 20U;
constexpr int kMostDepth = 64;

[[noreturn]] void refuse(const fs::path& file, std::string_view cause) {
  throw Error(ErrorCode::invalid_setting, fmt::format("cannot use {}: {}", file.string(), cause));
}

// JSON starts with an ASCII character, so a zero byte gives UTF-16 away even without its mark.
std::string as_utf8(const fs::path& file, std::string bytes) {
  const char* encoding = nullptr;
  if (bytes.size() >= 2 && (bytes.starts_with("\xFF\xFE") || bytes[1] == 0)) encoding = "UTF-16LE";
  if (bytes.size() >= 2 && (bytes.starts_with("\xFE\xFF") || bytes[0] == 0)) encoding = "UTF-16BE";
  if (encoding != nullptr) {
    std::string text(2 * bytes.size(), '\0');
    char* from = bytes.data();
    char* to = text.data();
    std::size_t unread = bytes.size();
    std::size_t room = text.size();
    iconv_t converter = iconv_open("UTF-8", encoding);
    if (reinterpret_cast<std::intptr_t>(converter) == -1)
      refuse(file, "it is UTF-16, which this host cannot convert. Save it as UTF-8");
    iconv(converter, &from, &unread, &to, &room);
    iconv_close(converter);
    if (unread > 0) refuse(file, "it is neither UTF-8 nor UTF-16");
    bytes = text.substr(0, text.size() - room);
  }
  if (bytes.find('\0') != std::string::npos) refuse(file, "it is neither UTF-8 nor UTF-16");
  return bytes.starts_with("\xEF\xBB\xBF") ? bytes.substr(3) : bytes;
}

Json parse(const fs::path& file, const std::string& text) {
  if (Json::accept(text + "\n{}", true)) return Json::object();  // It has only spaces and comments.
  std::vector<std::set<std::string>> keys;                       // Of each open object.
  const auto watch = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    using enum Json::parse_event_t;
    if (depth >= kMostDepth && (event == object_start || event == array_start))
      refuse(file, fmt::format("it is nested more than {} deep", kMostDepth));
    if (event == object_start) keys.emplace_back();
    if (event == object_end) keys.pop_back();
    if (event == key && !keys.back().insert(parsed.get<std::string>()).second)
      refuse(file, fmt::format("it has the key {} twice", parsed.dump()));
    return true;
  };
  try {
    Json settings = Json::parse(text, watch, true, true);
    if (!settings.is_object())
      refuse(file, R"(it must be one JSON object, such as {"backend": "cpu"})");
    return settings;
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // It starts with the exception's own name.
    refuse(file, message.substr(message.find("] ") + 2, 300));
  }
}

std::optional<std::string> read_text(const fs::path& file) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream(std::fopen(file.c_str(), "rbe"),
                                                               std::fclose);
  if (!stream && (errno == ENOENT || errno == ENOTDIR)) return std::nullopt;
  if (!stream) refuse(file, std::strerror(errno));
  std::string bytes;
  std::array<char, 4096> chunk{};
  while (std::feof(stream.get()) == 0 && std::ferror(stream.get()) == 0 &&
         bytes.size() <= kMostBytes) {
    bytes.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), stream.get()));
  }
  if (std::ferror(stream.get()) != 0) refuse(file, std::strerror(errno));
  if (bytes.size() > kMostBytes) refuse(file, "it is larger than 1 MiB");
  return as_utf8(file, std::move(bytes));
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

std::optional<std::string> read_config_text(const fs::path& file) {
  const auto text = read_text(file);
  return text && parse(file, *text).empty() ? "{}" : text;
}

std::optional<std::map<std::string, std::string>> read_config_file(const fs::path& file) {
  const auto text = read_text(file);
  if (!text) return std::nullopt;
  std::map<std::string, std::string> values;
  const auto add = [&](const std::string& key, const Json& value) {
    if (value.is_null()) return;
    std::string given = value.is_string() ? trimmed(value.get<std::string>()) : value.dump();
    if (value.is_number_float() && given.ends_with(".0")) given.resize(given.size() - 2);
    if (key == "plugin_path" && value.is_array() && std::ranges::all_of(value, &Json::is_string)) {
      given.clear();
      for (const Json& folder : value)
        given.append(given.empty() ? "" : ":").append(folder.get<std::string>());
    }
    if (!given.empty() && !values.emplace(key, given).second)
      refuse(file, fmt::format("it has the key \"{}\" twice", key));
  };
  const Json settings = parse(file, *text);
  for (const auto& [name, value] : settings.items()) {
    const std::string key = lower_case(trimmed(name));
    if (!value.is_object() || is_kernel_setting(key)) {
      add(key, value);
      continue;
    }
    for (const auto& [option, inner] : value.items())
      add(key + "." + lower_case(trimmed(option)), inner);
  }
  return values;
}

}  // namespace lockstep::detail
