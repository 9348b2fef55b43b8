#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include <lockstep/os/text.hpp>

namespace lockstep::os {
namespace {

// Not std::toupper and std::tolower, which follow the user's locale.
char shift_case(char letter, char from, char to) {
  return letter >= from && letter < from + 26 ? static_cast<char>(letter - from + to) : letter;
}

// How many insertions, deletions, changes and swaps of neighbours turn one word into the other.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector cost(a.size() + 1, std::vector<std::size_t>(b.size() + 1));
  for (std::size_t i = 0; i <= a.size(); ++i) {
    for (std::size_t j = 0; j <= b.size(); ++j) {
      std::size_t& best = cost[i][j];
      best = std::max(i, j);
      if (i == 0 || j == 0) continue;
      best = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1,
                       cost[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        best = std::min(best, cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost[a.size()][b.size()];
}

}  // namespace

std::string trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return {};
  return std::string(text.substr(first, text.find_last_not_of(kSpaces) + 1 - first));
}

std::string lower_case(std::string text) {
  for (char& letter : text) letter = shift_case(letter, 'A', 'a');
  return text;
}

std::string upper_case(std::string text) {
  for (char& letter : text) letter = shift_case(letter, 'a', 'A');
  return text;
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return trimmed(value != nullptr ? value : "");
}

std::string did_you_mean(std::string_view given, const std::vector<std::string>& names) {
  const auto distance = [&](const std::string& name) { return edit_distance(given, name); };
  const auto nearest = std::ranges::min_element(names, {}, distance);
  if (nearest == names.end() || distance(*nearest) > std::max<std::size_t>(1, given.size() / 3)) {
    return {};
  }
  return fmt::format(" Did you mean \"{}\"?", *nearest);
}

}  // namespace lockstep::os
