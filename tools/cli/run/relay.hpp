// Passes the ranks' output on as it comes, keeps its last lines, and copies it to their logs.
#pragma once

#include <array>
#include <filesystem>
#include <future>
#include <thread>
#include <vector>

#include "run/descriptor.hpp"

namespace lockstep::cli {

// Where the launcher writes to a terminal, so does a rank.
class Relay {
 public:
  // `log_dir` may be empty. Only its files count ranks from `first_rank`.
  Relay(int first_rank, int ranks, const std::filesystem::path& log_dir, int attempt);
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay() { finish(); }

  // A rank's standard output and error. They last until start(), unless that keeps them.
  [[nodiscard]] std::array<int, 2> ends_of(int rank) const;
  void start(bool keeps_ends);

  // Writes to a rank's standard output, which must have been kept. It does not wait long.
  void print(int rank, const std::string& text);

  // Passes on what is left. After that, last_lines may be called.
  void finish();
  [[nodiscard]] std::string last_lines(int rank) const;

 private:
  struct Channel {
    int rank;
    int target;
    Descriptor from{};
    Descriptor rank_end{};
  };
  struct Record {
    Descriptor log;
    std::string tail;
  };

  void serve();
  bool pass_on(Channel& channel);

  std::vector<Channel> channels_;  // By rank: one, or two if output and error go separate ways.
  std::vector<Record> records_;
  Descriptor finished_;
  std::shared_future<void> latest_printed_;
  std::thread thread_;
};

}  // namespace lockstep::cli
