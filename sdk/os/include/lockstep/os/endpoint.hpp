// Where a process listens.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep::os {

struct Endpoint {
  std::string host;
  int port = 0;

  [[nodiscard]] std::string text() const;
};

// HOST:PORT, with an IPv6 address in brackets.
[[nodiscard]] std::optional<Endpoint> parse_endpoint(std::string_view text);

}  // namespace lockstep::os
