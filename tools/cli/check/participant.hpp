// One rank of a check of collectives, with a communicator of the plugin under test.
#pragma once

#include <lockstep/settings.hpp>

#include "check/fixture.hpp"

namespace lockstep::check {

class Participant {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // Called by all ranks together. Ends the check as not supported if the plugin lacks the kind, or
  // declines to make a communicator.
  Participant(const BarePlugin& plugin, int kind, double timeout_seconds = 600);

  // Starts a request, and drives it until it has failed, or its work on the device is complete.
  [[nodiscard]] Refusal attempt(lks_collective collective) const;
  void run(const lks_collective& collective) const;

  [[nodiscard]] lks_stream* stream() const { return stream_.get(); }
  void abort(const char* cause) const;
  void leave() { communicator_.reset(); }

  // Both wait for all ranks, without the plugin. Each use needs a name of its own.
  void barrier_at(const std::string& name) const { std::ignore = agree_on(name, {}); }
  [[nodiscard]] Time agree_on(const std::string& name, Time own) const;  // The latest of all.

  const Placement place;
  const Fixture fixture;

 private:
  Settings settings_;
  lks_collectives table_{};
  std::shared_ptr<lks_store> store_;
  Owned<lks_stream> stream_;
  Owned<lks_communicator> communicator_;
};

}  // namespace lockstep::check
