#include <array>
#include <cstdio>

#include <lockstep/detail/logger.hpp>

namespace lockstep::detail {

void log(const Settings& settings, LogLevel level, std::string_view message) noexcept {
  if (level > settings.log_level) return;
  constexpr std::array kLabels{"error: ", "warning: ", "", "debug: "};
  const char* label = kLabels[static_cast<std::size_t>(level)];
  const int length = static_cast<int>(message.size());
  const char* text = message.data();
  // stdio, because this must work when memory has run out.
  if (settings.placement.world_size > 1) {
    std::fprintf(stderr, "lockstep: rank %d: %s%.*s\n", settings.placement.rank, label, length,
                 text);
  } else {
    std::fprintf(stderr, "lockstep: %s%.*s\n", label, length, text);
  }
}

}  // namespace lockstep::detail
