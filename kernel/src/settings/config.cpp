#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include <lockstep/detail/config.hpp>
#include <lockstep/os/endpoint.hpp>
#include <lockstep/os/text.hpp>
#include <lockstep/os/user_files.hpp>

#include "settings/config_file.hpp"

namespace lockstep::detail {
namespace {

constexpr std::array<std::string_view, 4> kLogLevels{"error", "warning", "info", "debug"};
constexpr std::array<std::string_view, 3> kTransports{"auto", "shm", "gloo"};
constexpr double kDefaultTimeout = 600;
constexpr double kLongestTimeout = 1e9;  // Keeps a deadline within what a clock can hold.

std::optional<Value> from_variable(const std::string& key) {
  std::string name = "LOCKSTEP_" + os::upper_case(key);
  std::ranges::replace_if(name, [](char letter) { return letter == '.' || letter == '-'; }, '_');
  std::string text = os::variable(name.c_str());
  if (text.empty()) return std::nullopt;
  return Value{key, std::move(text), std::move(name)};
}

}  // namespace

bool is_kernel_setting(std::string_view key) {
  return std::ranges::count(kKernelSettings, key) > 0;
}

std::string Value::word() const { return os::lower_case(text); }

std::int64_t Value::integer(std::int64_t lowest, std::int64_t highest) const {
  const auto number = os::parse<std::int64_t>(text);
  if (!number || *number < lowest || *number > highest) {
    throw wrong(fmt::format("a whole number from {} to {}", lowest, highest));
  }
  return *number;
}

std::uint64_t Value::natural() const {
  if (const auto number = os::parse<std::uint64_t>(text)) return *number;
  throw wrong(
      fmt::format("a whole number from 0 to {}", std::numeric_limits<std::uint64_t>::max()));
}

double Value::real() const {
  const auto number = os::parse<double>(text);
  if (!number || !std::isfinite(*number)) throw wrong("a number");
  return *number;
}

bool Value::flag() const {
  const std::string given = word();
  if (given == "true" || given == "1" || given == "on" || given == "yes") return true;
  if (given == "false" || given == "0" || given == "off" || given == "no") return false;
  throw wrong("true or false");
}

double Value::seconds() const {
  if (real() <= 0) throw wrong("a number of seconds above 0");
  return std::min(real(), kLongestTimeout);
}

LogLevel Value::log_level() const {
  const auto* known = std::ranges::find(kLogLevels, word());
  if (known == kLogLevels.end()) throw wrong("error, warning, info or debug");
  return static_cast<LogLevel>(known - kLogLevels.begin());
}

Transport Value::transport() const {
  const auto* known = std::ranges::find(kTransports, word());
  if (known == kTransports.end()) throw wrong("auto, shm or gloo");
  return static_cast<Transport>(known - kTransports.begin());
}

std::string Value::address() const {
  if (!os::parse_endpoint(text)) throw wrong("HOST:PORT, with a port from 1 to 65535");
  return text;
}

Error Value::wrong(std::string_view expected) const {
  const std::string origin = source.empty() ? "" : " (set by " + source + ")";
  return {ErrorCode::invalid_setting,
          fmt::format("{} is \"{}\"{}, but must be {}", key, text, origin, expected)};
}

Config::Config(const Options& options) : from_code_(options.plugin_options) {
  for (const auto& [key, value] : options.plugin_options) {
    if (key.find('.') == std::string::npos) {
      throw Error(ErrorCode::invalid_setting,
                  fmt::format("the plugin option \"{}\" must be written as NAME.option", key));
    }
  }
  const auto add = [this](const char* key, const auto& value) {
    if (value) from_code_[key] = fmt::format("{}", *value);
  };
  add("backend", options.backend);
  add("device", options.device);
  add("plugin_path", options.plugin_path);
  add("threads", options.threads);
  add("seed", options.seed);
  add("timeout", options.timeout);
  add("trace", options.trace);
  add("record", options.record);
  add("audit", options.audit);
  add("address", options.address);
  add("interface", options.interface);
  if (options.transport)
    from_code_["transport"] = kTransports.at(static_cast<std::size_t>(*options.transport));
  if (options.log_level)
    from_code_["log_level"] = kLogLevels.at(static_cast<std::size_t>(*options.log_level));

  const auto load = [this](const std::filesystem::path& file) {
    const auto values = file.empty() ? std::nullopt : read_config_file(file);
    if (!values) return false;
    for (const auto& [key, text] : *values) stored_.push_back({key, text, file.string(), file});
    return true;
  };
  if (const auto named = from_variable("config");
      named && !load(std::filesystem::absolute(named->text))) {
    throw Error(ErrorCode::invalid_setting,
                fmt::format("LOCKSTEP_CONFIG names {}, but there is no such file", named->text));
  }
  const std::filesystem::path active = os::user_config_file(false);
  load(active);
  if (active != os::user_config_file(true)) load(os::user_config_file(true));
}

std::optional<Value> Config::find(const std::string& key) const {
  const auto given = from_code_.find(key);
  if (given != from_code_.end()) return Value{key, os::trimmed(given->second), "the code"};
  if (auto value = from_variable(key)) return value;
  const auto stored = std::ranges::find(stored_, key, &Value::key);
  return stored != stored_.end() ? std::optional(*stored) : std::nullopt;
}

std::vector<std::string> Config::keys_under(std::string_view prefix) const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : from_code_) {
    if (key.starts_with(prefix)) keys.push_back(key);
  }
  return keys;
}

Settings Config::settings() const {
  Settings settings;
  const auto backend = find("backend");
  settings.backend = backend ? backend->word() : "cpu";
  if (const auto seed = find("seed")) settings.seed = seed->natural();
  const auto timeout = find("timeout");
  settings.timeout = std::chrono::duration<double>(timeout ? timeout->seconds() : kDefaultTimeout);
  if (const auto level = find("log_level")) settings.log_level = level->log_level();
  if (const auto transport = find("transport")) settings.transport = transport->transport();
  if (const auto address = find("address")) settings.address = address->address();
  if (const auto interface = find("interface")) settings.interface = interface->text;
  if (const auto record = find("record")) settings.record = record->text;
  if (const auto audit = find("audit")) settings.audit = audit->integer(0, INT32_MAX);
  settings.placement = read_placement();
  return settings;
}

}  // namespace lockstep::detail
