// The variables that tell a rank its place: Lockstep's, and torchrun's.
#pragma once

#include <map>
#include <string>

#include "run/attempt.hpp"
#include "run/descriptor.hpp"

namespace lockstep::cli {

class RankVariables {
 public:
  RankVariables(const RunOptions& options, int ranks, int attempt, const std::string& store);

  [[nodiscard]] std::map<std::string, std::string> of(int rank, const RankPlace& place) const;

 private:
  Descriptor port_;  // Keeps MASTER_PORT from other jobs.
  std::map<std::string, std::string> shared_;
};

}  // namespace lockstep::cli
