#include "settings/config_file.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include <lockstep/detail/config.hpp>
#include <lockstep/error.hpp>
#include <lockstep/os/text.hpp>
#include <lockstep/os/user_files.hpp>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int kMostDepth = 64;

[[noreturn]] void refuse(const fs::path& file, std::string_view cause) {
  throw Error(ErrorCode::invalid_setting, fmt::format("cannot use {}: {}", file.string(), cause));
}

Json parse_settings(const fs::path& file, const std::string& text) {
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

std::optional<std::string> text_of(const fs::path& file) {
  try {
    return os::read_text(file);
  } catch (const std::invalid_argument& error) {
    refuse(file, error.what());
  }
}

}  // namespace

std::optional<std::string> read_config_text(const fs::path& file) {
  const auto text = text_of(file);
  return text && parse_settings(file, *text).empty() ? "{}" : text;
}

std::optional<std::map<std::string, std::string>> read_config_file(const fs::path& file) {
  const auto text = text_of(file);
  if (!text) return std::nullopt;
  std::map<std::string, std::string> values;
  const auto add = [&](const std::string& key, const Json& value) {
    if (value.is_null()) return;
    std::string given = value.is_string() ? os::trimmed(value.get<std::string>()) : value.dump();
    if (value.is_number_float() && given.ends_with(".0")) given.resize(given.size() - 2);
    if (key == "plugin_path" && value.is_array() && std::ranges::all_of(value, &Json::is_string)) {
      given.clear();
      for (const Json& folder : value)
        given.append(given.empty() ? "" : ":").append(folder.get<std::string>());
    }
    if (!given.empty() && !values.emplace(key, given).second)
      refuse(file, fmt::format("it has the key \"{}\" twice", key));
  };
  const Json settings = parse_settings(file, *text);
  for (const auto& [name, value] : settings.items()) {
    const std::string key = os::lower_case(os::trimmed(name));
    if (!value.is_object() || is_kernel_setting(key)) {
      add(key, value);
      continue;
    }
    for (const auto& [option, inner] : value.items())
      add(key + "." + os::lower_case(os::trimmed(option)), inner);
  }
  return values;
}

}  // namespace lockstep::detail
