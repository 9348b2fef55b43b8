// Finds each setting's value, and remembers where it came from.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/error.hpp>
#include <lockstep/settings.hpp>

namespace lockstep::detail {

[[nodiscard]] std::string lower_case(std::string text);

// A setting as text. Each reader throws ErrorCode::invalid_setting, naming the source.
struct Value {
  std::string key;
  std::string text;    // Without the spaces around it.
  std::string source;  // "the code", or a variable's name.

  [[nodiscard]] std::string word() const { return lower_case(text); }
  [[nodiscard]] std::int64_t integer(std::int64_t lowest, std::int64_t highest) const;
  [[nodiscard]] std::uint64_t natural() const;
  [[nodiscard]] double real() const;
  [[nodiscard]] bool flag() const;

  [[nodiscard]] Error wrong(std::string_view expected) const;
};

class Config {
 public:
  explicit Config(const Options& options);

  // The code's value, else that of the key's variable unless it is empty.
  [[nodiscard]] std::optional<Value> find(const std::string& key) const;

  // The keys that the code gave and that start with the prefix.
  [[nodiscard]] std::vector<std::string> keys_under(std::string_view prefix) const;

  // All settings but the device, which depends on what the backend finds.
  [[nodiscard]] Settings settings() const;

 private:
  std::map<std::string, std::string> from_code_;
};

}  // namespace lockstep::detail
