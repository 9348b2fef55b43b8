#include "meeting/venue.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <mutex>
#include <sstream>

#include <lockstep/plugin/detail/own_descriptor.hpp>

#include "meeting/launchers.hpp"
#include "meeting/local_socket.hpp"
#include "meeting/network.hpp"
#include "meeting/token.hpp"

namespace lockstep::detail {
namespace {

// A socket's name is held until its process ends, however that ends.
void claim_rank(const Venue& venue, plugin::detail::OwnDescriptor& claim) {
  const std::string name = fmt::format("{}-rank-{}", venue.pass.job, venue.place.rank);
  if (claim.get() < 0) claim.reset(listen_locally(name));
  if (claim.get() >= 0) return;
  plugin::detail::OwnDescriptor other;
  other.reset(connect_locally(name));
  throw Error(ErrorCode::failed,
              fmt::format("process {} is rank {} already. For a program that a rank starts to be a "
                          "job of its own, give it LOCKSTEP_WORLD_SIZE=1.",
                          own_process_at(other.get()), venue.place.rank));
}

void find_launcher(Venue& venue) {
  const std::string store = variable(kStoreVariable);
  const std::size_t at = store.find('@');
  venue.has_launcher = !store.empty();
  venue.pass.job = store.substr(0, at);
  if (const auto door =
          at != std::string::npos ? parse_endpoint(store.substr(at + 1)) : std::nullopt) {
    venue.doors = {*door};
    venue.pass.token = read_token();
  }
}

void find_rank_zero(Venue& venue, Launcher launcher, const Settings& settings) {
  const bool spans_hosts = venue.place.local_size < venue.place.world_size;
  std::string identity =
      launcher == Launcher::lockstep ? settings.address : job_identity(launcher, spans_hosts);
  if (spans_hosts || launcher == Launcher::lockstep) {
    const auto door =
        settings.address.empty() ? default_address(launcher) : parse_endpoint(settings.address);
    if (!door && launcher == Launcher::lockstep) {
      throw Error(ErrorCode::failed,
                  "LOCKSTEP_WORLD_SIZE is above 1, but there is no launcher. Start the job with "
                  "`lockstep run`, or set LOCKSTEP_ADDRESS.");
    }
    if (!door) {
      throw Error(ErrorCode::invalid_setting,
                  "the job spans hosts, so it needs the setting `address`. Give all ranks "
                  "LOCKSTEP_ADDRESS=HOST:PORT, "
                  "with the host of rank 0 and a free port.");
    }
    venue.doors = {*door};
    venue.pass.token = read_token();
    identity += std::to_string(door->port);
  }
  venue.pass.job = "lockstep-" + digest_of(identity);
}

// Serves the store, and lets in other hosts if there is a door.
void serve(Venue& venue) {
  venue.server = std::make_unique<StoreServer>(venue.place.world_size, venue.pass.job,
                                               StoreServer::Owner::rank_zero);
  if (!venue.doors.empty()) {
    const int port = venue.server->open_door(venue.doors.front(), venue.pass.token);
    for (Endpoint& door : venue.doors) door.port = port;
  }
}

std::vector<std::string> gather(const Peers& peers, std::string own, std::size_t size) {
  own.resize(size);
  std::string all(size * peers.size, '\0');
  peers.all_gather(own.data(), all.data(), size);
  std::vector<std::string> texts;
  texts.reserve(peers.size);
  for (int rank = 0; rank < peers.size; ++rank)
    texts.emplace_back(all.substr(rank * size, size).c_str());
  if (texts[peers.rank] != own.substr(0, own.find('\0')))
    throw Error(ErrorCode::invalid_argument,
                "the all-gather function has not put this rank's bytes in its place");
  return texts;
}

// As words: "at", the job, the token, the port, and the addresses to try.
std::string invite(Venue& venue, bool spans_hosts, const Settings& settings) {
  venue.pass = {"lockstep-" + random_word(), random_word()};
  const auto given = parse_endpoint(settings.address);
  std::vector<std::string> addresses;
  if (spans_hosts) {
    addresses = given ? std::vector{given->host} : addresses_of(settings.interface);
    venue.doors = {given.value_or(Endpoint{addresses.size() == 1 ? addresses.front() : "", 0})};
    addresses.resize(std::clamp<std::size_t>(addresses.size(), 1, 16), "127.0.0.1");
  }
  serve(venue);
  return fmt::format("at {} {} {} {}", venue.pass.job, venue.pass.token,
                     spans_hosts ? venue.doors.front().port : 0, fmt::join(addresses, " "));
}

}  // namespace

std::shared_ptr<const Venue> venue_of_job(const Settings& settings) {
  struct Known {
    std::mutex mutex;
    plugin::detail::OwnDescriptor claim;
    std::shared_ptr<const Venue> venue;
  };
  static Known& known = *new Known;  // Peers may need the store until this process is gone.
  const std::scoped_lock lock(known.mutex);
  if (known.venue) return known.venue;
  const auto venue = std::make_shared<Venue>();
  venue->place = settings.placement;
  const Launcher launcher = read_launcher();
  if (launcher == Launcher::lockstep) find_launcher(*venue);
  if (venue->place.world_size == 1) return venue;
  if (!venue->has_launcher) find_rank_zero(*venue, launcher, settings);
  claim_rank(*venue, known.claim);
  if (!venue->has_launcher && venue->place.rank == 0) serve(*venue);
  return known.venue = venue;
}

std::shared_ptr<const Venue> venue_of(const Peers& peers, const Settings& settings) {
  if (peers.rank < 0 || peers.rank >= peers.size || !peers.all_gather) {
    throw Error(
        ErrorCode::invalid_argument,
        fmt::format(
            "the peers need an all-gather function, and a rank below their size: it is {} of {}",
            peers.rank, peers.size));
  }
  const auto venue = std::make_shared<Venue>();
  venue->place = {peers.rank, peers.size, settings.placement.local_rank,
                  settings.placement.local_size};
  if (peers.size == 1) return venue;
  const auto hosts = gather(peers, digest_of(host_identity()), 32);

  std::string invitation;
  try {
    if (peers.rank == 0)
      invitation = invite(*venue, std::ranges::count(hosts, hosts[0]) < peers.size, settings);
  } catch (const std::exception& error) {  // The others are waiting for an answer.
    invitation = fmt::format("rank 0 cannot serve the others: {}", error.what());
  }
  invitation = gather(peers, invitation, 1024).front();
  if (!invitation.starts_with("at ")) throw Error(ErrorCode::failed, invitation, 0);
  std::istringstream words(invitation.substr(3));
  Endpoint door;
  words >> venue->pass.job >> venue->pass.token >> door.port;
  while (hosts[peers.rank] != hosts[0] && words >> door.host) venue->doors.push_back(door);
  return venue;
}

}  // namespace lockstep::detail
