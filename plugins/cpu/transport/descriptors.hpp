// Finds the descriptors that Gloo has opened. It does not tell them, and lets children inherit
// them, and a socket that a child holds would hide its rank's death.
#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace lockstep::cpu {

// The sockets with one of these ends, each of which starts with a sockaddr, and what polls them.
inline std::vector<int> descriptors_with(const std::vector<std::string>& ends) {
  const auto has_end = [&](int number, auto read_end) {
    sockaddr_storage end{};
    socklen_t size = sizeof(end);
    if (read_end(number, reinterpret_cast<sockaddr*>(&end), &size) != 0) return false;
    return std::ranges::any_of(ends, [&](const std::string& known) {
      return known.starts_with(std::string_view(reinterpret_cast<const char*>(&end), size));
    });
  };
  const auto is_ours = [&](int number) {
    return has_end(number, getsockname) || has_end(number, getpeername);
  };
  const auto polls_ours = [&](const std::filesystem::path& file) {
    std::ifstream info(file);
    std::string word;
    while (info >> word && word != "tfd:") continue;
    int polled = -1;
    return info >> polled && is_ours(polled);
  };
  std::vector<int> found;
  std::error_code ignored;
  for (const std::filesystem::path& file :
       std::filesystem::directory_iterator("/proc/self/fdinfo", ignored)) {
    const int number = std::stoi(file.filename());
    if (is_ours(number) || polls_ours(file)) found.push_back(number);
  }
  return found;
}

}  // namespace lockstep::cpu
