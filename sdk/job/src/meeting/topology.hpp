// Which ranks of a join are on which host, and how the others reach this one.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "meeting/store_client.hpp"

namespace lockstep::detail {

// As lks_group has them.
struct Topology {
  std::vector<std::int32_t> hosts;
  std::string address;
};

// Called by all ranks together.
[[nodiscard]] Topology survey(StoreClient& store);

}  // namespace lockstep::detail
