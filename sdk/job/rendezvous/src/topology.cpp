#include <fmt/format.h>

#include <algorithm>
#include <map>

#include <lockstep/rendezvous/token.hpp>
#include <lockstep/rendezvous/topology.hpp>

namespace lockstep::detail {
namespace {

// The address from which this rank has reached the store. On the store's own host that says
// nothing, so there it is the one at which another host has.
std::string own_address(StoreClient& store) {
  const Ends ends = store.ends();
  const auto seen = store.exchange("store's address", ends.peer);
  if (!store.settings().interface.empty()) return addresses_of(store.settings().interface).front();
  if (!ends.own.empty()) return ends.own;
  const auto other = std::ranges::find_if_not(seen, &std::string::empty);
  return other != seen.end() ? *other : "127.0.0.1";
}

}  // namespace

Topology read_topology(StoreClient& store) {
  const Settings& settings = store.settings();
  if (settings.placement.world_size == 1) return {{0}, ""};
  const auto all = store.exchange(
      "host", fmt::format("{}{}", static_cast<int>(settings.transport), host_identity()));
  Topology topology;
  if (settings.placement.rank == 0) store.put("number", random_word().substr(0, 8));
  topology.number = std::stoull(store.get(0, "number"), nullptr, 16);
  std::map<std::string_view, int> firsts;
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    if (all[rank][0] != all[0][0])
      throw Error(ErrorCode::invalid_setting,
                  fmt::format("ranks 0 and {} disagree on the setting `transport`", rank));
    const int first = firsts.emplace(all[rank], rank).first->second;
    if (first != 0 && settings.transport == Transport::shm) {
      throw Error(
          ErrorCode::invalid_setting,
          fmt::format("transport is \"shm\", but ranks 0 and {} are not on one host", rank));
    }
    topology.hosts.push_back(settings.transport == Transport::gloo ? rank : first);
  }
  topology.address = firsts.size() > 1 ? own_address(store) : "127.0.0.1";
  return topology;
}

}  // namespace lockstep::detail
