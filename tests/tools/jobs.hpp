// Jobs whose ranks are shell scripts.
#pragma once

#include <gmock/gmock.h>

#include <sstream>

#include "support/errors.hpp"
#include "support/process.hpp"
#include "support/surroundings.hpp"

namespace lockstep::test {

inline Command shell(int ranks, const std::string& script, const Command& options = {}) {
  return launch(ranks, {"sh", "-c", script}, options);
}

inline std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

inline std::vector<std::string> await_lines(const Process& process, std::size_t count) {
  EXPECT_TRUE(eventually([&] { return lines_of(process.out_so_far()).size() >= count; }));
  return lines_of(process.out_so_far());
}

// A zombie has ended too: in a container there may be nobody to reap it.
inline bool all_end(const std::vector<std::string>& ids) {
  return eventually([&] {
    return std::ranges::all_of(ids, [](const std::string& id) {
      const std::string state = read_file("/proc/" + id + "/stat");
      return state.empty() || state.find(") Z ") != std::string::npos;
    });
  });
}

}  // namespace lockstep::test
