#include <fmt/format.h>

#include <cstdint>

#include <lockstep/os/endpoint.hpp>
#include <lockstep/os/text.hpp>

namespace lockstep::os {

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

}  // namespace lockstep::os
