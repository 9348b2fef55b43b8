// Tests that run on each simulated backend. Each needs a process of its own, since the simulated
// runtime starts once, as a real one does.
#pragma once

#include "simulator/control.hpp"
#include "support/ranks.hpp"
#include "support/values.hpp"

namespace lockstep::test {

class OnSimulatedGpus : public testing::TestWithParam<std::string> {
 protected:
  static bool is_cuda() { return GetParam() == "simcuda"; }

  static Variables with(const std::string& simulate = "", Variables more = {}) {
    more.insert({{"LOCKSTEP_BACKEND", GetParam()},
                 {"LOCKSTEP_PLUGIN_PATH", BUILD_FOLDER "/tests/plugins"},
                 {"SIMULATE", simulate}});
    return more;
  }
};

// Joins, and counts the collectives from then on.
inline Communicator joined(const Runtime& runtime) {
  Communicator world = join(runtime);
  sim::set("collectives", 0);
  return world;
}

inline auto simulated_backends() { return testing::Values("simcuda", "simhip"); }

inline std::string backend_name(const testing::TestParamInfo<std::string>& test) {
  return test.param;
}

}  // namespace lockstep::test
