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
  std::int64_t batch = 128;
  int shards = 4;
  std::optional<std::uint64_t> seed;
  double dropout = 0;
  lockstep::Type precision = lockstep::Type::f32;
  std::int64_t accumulate = 1;
  std::int64_t warmup = 0;  // Off at 0, like the next three.
  double clip = 0;
  std::int64_t patience = 0;
  std::int64_t checkpoint_every = 0;
  std::filesystem::path checkpoint_dir;
  std::int64_t train_limit = std::numeric_limits<std::int64_t>::max();
  std::int64_t test_limit = std::numeric_limits<std::int64_t>::max();
  std::optional<std::filesystem::path> output;
  lockstep::ProgressStyle progress = lockstep::ProgressStyle::automatic;
};

// Returns an exit status if the program should end instead of training, as after --help.
[[nodiscard]] std::optional<int> parse_flags(int argc, char** argv, Flags& flags);

}  // namespace fashion
