// What `lockstep run` is told.
#pragma once

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::cli {

struct RunOptions {
  enum class Restart { hardware, always, never };

  int least_ranks = 1;
  int most_ranks = 1;
  bool is_elastic = false;  // They were given as MIN:MAX.
  Restart restart = Restart::hardware;
  int max_restarts = 3;
  std::string health_check;
  std::chrono::duration<double> grace{30};
  std::optional<std::chrono::duration<double>> stall_timeout;
  bool binds = true;
  std::optional<int> numa_node;  // Else that of each rank's device.
  std::filesystem::path log_dir;
  std::vector<std::string> command;
};

// Not fmt::print, which would throw if nobody reads standard error any more.
inline void say(const std::string& text) { std::fprintf(stderr, "lockstep: %s\n", text.c_str()); }

}  // namespace lockstep::cli
