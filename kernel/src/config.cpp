#include "config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "config_file.hpp"
#include "logger.hpp"
#include "plugin_search.hpp"

namespace lockstep::detail {
namespace {

constexpr std::array<std::string_view, 4> kLogLevels{"error", "warning", "info", "debug"};
constexpr std::array<std::string_view, 3> kTransports{"auto", "shm", "gloo"};
constexpr double kDefaultTimeout = 600;
constexpr double kLongestTimeout = 1e9;  // Keeps a deadline within what a clock can hold.

// Not std::toupper and std::tolower, which follow the user's locale.
char shift_case(char letter, char from, char to) {
  return letter >= from && letter < from + 26 ? static_cast<char>(letter - from + to) : letter;
}

std::optional<Value> from_variable(const std::string& key) {
  std::string name = "LOCKSTEP_";
  for (const char letter : key)
    name += letter == '.' || letter == '-' ? '_' : shift_case(letter, 'a', 'A');
  std::string text = variable(name.c_str());
  if (text.empty()) return std::nullopt;
  return Value{key, std::move(text), std::move(name)};
}

template <class Number>
std::optional<Number> parse(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc{} && end == text.end() ? std::optional(number) : std::nullopt;
}

}  // namespace

std::string trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return {};
  return std::string(text.substr(first, text.find_last_not_of(kSpaces) + 1 - first));
}

bool is_kernel_setting(std::string_view key) {
  return std::ranges::count(kKernelSettings, key) > 0;
}

std::string lower_case(std::string text) {
  for (char& letter : text) letter = shift_case(letter, 'A', 'a');
  return text;
}

std::int64_t Value::integer(std::int64_t lowest, std::int64_t highest) const {
  const auto number = parse<std::int64_t>(text);
  if (!number || *number < lowest || *number > highest) {
    throw wrong(fmt::format("a whole number from {} to {}", lowest, highest));
  }
  return *number;
}

std::uint64_t Value::natural() const {
  if (const auto number = parse<std::uint64_t>(text)) return *number;
  throw wrong(
      fmt::format("a whole number from 0 to {}", std::numeric_limits<std::uint64_t>::max()));
}

double Value::real() const {
  const auto number = parse<double>(text);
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
  if (!parse_endpoint(text)) throw wrong("HOST:PORT, with a port from 1 to 65535");
  return text;
}

std::optional<Endpoint> parse_endpoint(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) return std::nullopt;
  std::string_view host = text.substr(0, colon);
  const bool has_brackets = host.starts_with('[') && host.ends_with(']');
  if (has_brackets) host = host.substr(1, host.size() - 2);
  const auto port = parse<std::uint16_t>(text.substr(colon + 1));
  if (!port || *port == 0 || host.empty() ||
      host.find_first_of(has_brackets ? " /[]" : " /[]:") != std::string_view::npos)
    return std::nullopt;
  return Endpoint{std::string(host), *port};
}

std::string Endpoint::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

Settings read_settings() { return Config({}).settings(); }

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
  const std::filesystem::path active = user_config_file(false);
  load(active);
  if (active != user_config_file(true)) load(user_config_file(true));
}

std::optional<Value> Config::find(const std::string& key) const {
  const auto given = from_code_.find(key);
  if (given != from_code_.end()) return Value{key, trimmed(given->second), "the code"};
  if (auto value = from_variable(key)) return value;
  const auto stored = std::ranges::find(stored_, key, &Value::key);
  return stored != stored_.end() ? std::optional(*stored) : std::nullopt;
}

void Config::warn_of_unknown_keys(const Settings& settings,
                                  const std::vector<std::string>* options) const {
  if (settings.placement.rank != 0) return;
  std::vector<std::string> known(kKernelSettings.begin(), kKernelSettings.end());
  if (options != nullptr) known.insert(known.end(), options->begin(), options->end());
  for (const Value& value : stored_) {
    const bool is_judged = value.key.find('.') == std::string::npos ||
                           (options != nullptr && value.key.starts_with(settings.backend + "."));
    if (!is_judged) warn_of_misspelt_backend(settings, value);
    if (!is_judged || std::ranges::count(known, value.key) > 0) continue;
    log(settings, LogLevel::warning,
        fmt::format("{} has the unknown key \"{}\".{}", value.source, value.key,
                    did_you_mean(value.key, known)));
  }
}

// A file may well have options for a backend that this host lacks, so only a near miss counts.
void Config::warn_of_misspelt_backend(const Settings& settings, const Value& value) const {
  const std::string backend = value.key.substr(0, value.key.find('.'));
  std::vector<std::string> names;
  for (const auto& [name, file] : installed_plugins(*this)) names.push_back(name);
  if (std::ranges::count(names, backend) > 0) return;
  if (const std::string hint = did_you_mean(backend, names); !hint.empty())
    log(settings, LogLevel::warning,
        fmt::format("{} has the key \"{}\", but there is no such backend.{}", value.source,
                    value.key, hint));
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
  settings.placement = read_placement();
  return settings;
}

}  // namespace lockstep::detail
