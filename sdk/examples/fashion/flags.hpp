// The command line of lockstep-fashion.
#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>

#include <lockstep/trainer.hpp>

namespace fashion {

struct Flags {
  std::filesystem::path data = "/usr/share/datasets/fashion-mnist";
  std::int64_t epochs = 5;
  lockstep::Batching batching;
  std::optional<std::uint64_t> seed;
  double dropout = 0;
  std::int64_t train_limit = std::numeric_limits<std::int64_t>::max();
  std::int64_t test_limit = std::numeric_limits<std::int64_t>::max();
  std::optional<std::filesystem::path> output;
  lockstep::ProgressStyle progress = lockstep::ProgressStyle::automatic;
};

// Returns an exit status if the program should end instead of training, as after --help.
[[nodiscard]] std::optional<int> parse_flags(int argc, char** argv, Flags& flags);

}  // namespace fashion
