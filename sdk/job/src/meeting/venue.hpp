// Where the ranks of a job meet: at the store of `lockstep run`, or else at one that rank 0 serves.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/communicator.hpp>

#include "meeting/door.hpp"
#include "meeting/store_server.hpp"

namespace lockstep::detail {

struct Venue {
  Placement place;
  Pass pass{};                    // Its job is also the name of the store's local socket.
  std::vector<Endpoint> doors{};  // Any of them leads to the store. With none, it is on this host.
  bool has_launcher = false;      // Else rank 0 may not have started its store yet.
  std::unique_ptr<StoreServer> server{};
  mutable std::atomic_flag has_joined{};
};

// That of the job which has started this process. It makes this process the rank's only holder.
[[nodiscard]] std::shared_ptr<const Venue> venue_of_job(const Settings& settings);

// A new one. Called by all the peers together.
[[nodiscard]] std::shared_ptr<const Venue> venue_of(const Peers& peers, const Settings& settings);

}  // namespace lockstep::detail
