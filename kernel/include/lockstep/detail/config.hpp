// Finds each setting's value, and remembers where it came from. It may change at any time.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/error.hpp>
#include <lockstep/settings.hpp>

namespace lockstep::detail {

inline constexpr std::array<std::string_view, 13> kKernelSettings{
    "address", "audit", "backend", "device",  "interface", "log_level", "plugin_path",
    "record",  "seed",  "threads", "timeout", "trace",     "transport"};

[[nodiscard]] bool is_kernel_setting(std::string_view key);

// A setting as text. Each reader throws ErrorCode::invalid_setting, naming the source.
struct Value {
  std::string key;
  std::string text;    // Without the spaces around it.
  std::string source;  // "the code", a variable's name, or a file.
  std::filesystem::path file{};

  [[nodiscard]] std::string word() const;
  [[nodiscard]] std::int64_t integer(std::int64_t lowest, std::int64_t highest) const;
  [[nodiscard]] std::uint64_t natural() const;
  [[nodiscard]] double real() const;
  [[nodiscard]] bool flag() const;
  [[nodiscard]] double seconds() const;
  [[nodiscard]] LogLevel log_level() const;
  [[nodiscard]] Transport transport() const;
  [[nodiscard]] std::string address() const;

  [[nodiscard]] Error wrong(std::string_view expected) const;
};

class Config {
 public:
  // Reads the config files.
  explicit Config(const Options& options);

  // The code's value, else that of the key's variable unless it is empty, else the first file's.
  [[nodiscard]] std::optional<Value> find(const std::string& key) const;

  // The keys that the code gave and that start with the prefix.
  [[nodiscard]] std::vector<std::string> keys_under(std::string_view prefix) const;

  // All that the files have, the first file's first.
  [[nodiscard]] const std::vector<Value>& stored() const { return stored_; }

  // All settings but the device, which depends on what the backend finds.
  [[nodiscard]] Settings settings() const;

 private:
  std::map<std::string, std::string> from_code_;
  std::vector<Value> stored_;
};

[[nodiscard]] Placement read_placement();

// As UTF-8, and checked to be a JSON object, which may have comments. Nothing if it does not exist.
[[nodiscard]] std::optional<std::string> read_config_text(const std::filesystem::path& file);

}  // namespace lockstep::detail
