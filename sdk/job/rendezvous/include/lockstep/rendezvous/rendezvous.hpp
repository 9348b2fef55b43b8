// Where the ranks of a job meet: at the store of `lockstep run`, or else at one that rank 0 serves.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include <lockstep/os/endpoint.hpp>
#include <lockstep/rendezvous/store_server.hpp>
#include <lockstep/rendezvous/tcp_listener.hpp>
#include <lockstep/settings.hpp>

namespace lockstep::detail {

struct Rendezvous {
  Placement place;
  Credentials credentials{};  // Its job is also the name of the store's local socket.
  std::vector<os::Endpoint>
      endpoints{};            // Any of them leads to the store. With none, it is on this host.
  bool has_launcher = false;  // Else rank 0 may not have started its store yet.
  bool heals = false;
  std::unique_ptr<StoreServer> server{};
  mutable std::atomic_flag has_joined{};
};

// That of the job which has started this process. It makes this process the rank's only holder.
[[nodiscard]] std::shared_ptr<const Rendezvous> rendezvous_of_job(const Settings& settings);

// As the public Peers.
struct PeerGroup {
  int rank;
  int size;
  std::function<void(const void* own, void* all, std::size_t bytes)> all_gather;
};

// A new one. Called by all the peers together.
[[nodiscard]] std::shared_ptr<const Rendezvous> rendezvous_of(const PeerGroup& peers,
                                                              const Settings& settings);

}  // namespace lockstep::detail
