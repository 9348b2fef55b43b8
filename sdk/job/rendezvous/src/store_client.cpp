#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <chrono>
#include <optional>
#include <set>
#include <thread>

#include <lockstep/os/endpoint.hpp>
#include <lockstep/os/own_descriptor.hpp>
#include <lockstep/plugin/error.hpp>
#include <lockstep/rendezvous/asio.hpp>
#include <lockstep/rendezvous/store_client.hpp>

#include "local_socket.hpp"
#include "store_protocol.hpp"

namespace lockstep::detail {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// A socket, or -1 with the reason in `obstacle`.
int reach(const Rendezvous& rendezvous, Seconds limit, std::string& obstacle) {
  if (!rendezvous.server && !rendezvous.endpoints.empty()) {
    for (const os::Endpoint& endpoint : rendezvous.endpoints) {
      const int socket =
          dial(endpoint, rendezvous.credentials,
               std::min(limit, Seconds(rendezvous.endpoints.size() > 1 ? 3 : 30)), obstacle);
      if (socket >= 0) return socket;
      obstacle = fmt::format("{}: {}", endpoint.text(), obstacle);
    }
    return -1;
  }
  const int socket = connect_locally(rendezvous.credentials.job);
  obstacle = socket < 0 ? "it has not joined, or has ended" : "another user has taken its socket";
  if (socket < 0 || own_process_at(socket) >= 0) return socket;
  close(socket);
  return -1;
}

}  // namespace

class StoreClient::Connection {
 public:
  // Takes over the socket.
  Connection(const Rendezvous& rendezvous, int socket, Seconds timeout)
      : has_launcher_(rendezvous.has_launcher),
        timeout_(timeout),
        socket_(adopt(context_, socket)) {
    kept_from_children_.borrow(socket);
  }

  // Says one thing to the launcher, if there is one and it answers at once.
  static void report(const Rendezvous& rendezvous, StoreVerb verb, std::string_view key,
                     const std::string& value) noexcept {
    if (!rendezvous.has_launcher) return;
    plugin::ErrorSlot ignored;
    plugin::guard(&ignored, [&] {
      constexpr Seconds kPatience{1};
      std::string obstacle;
      if (const int socket = reach(rendezvous, kPatience, obstacle); socket >= 0)
        Connection(rendezvous, socket, kPatience).tell(verb, rendezvous.place.rank, key, value);
    });
  }

  [[nodiscard]] Ends ends() { return ends_of(socket_.native_handle()); }

  // The reply's verb, or nothing if it has not come in time.
  std::optional<StoreVerb> ask(StoreVerb verb, int rank, std::string_view key, std::string& value) {
    if (key.size() > kMostStoreBytes || value.size() > kMostStoreBytes) {
      throw plugin::Error(
          LKS_INVALID_ARGUMENT,
          fmt::format("the store takes at most {} bytes at a time", kMostStoreBytes));
    }
    StoreHeader header{verb, rank, static_cast<std::uint32_t>(key.size()),
                       static_cast<std::uint32_t>(value.size())};
    const auto header_bytes = asio::buffer(&header, sizeof(header));
    const std::array<asio::const_buffer, 3> request{
        header_bytes, asio::buffer(key.data(), key.size()), asio::buffer(value)};
    if (!in_time([&](auto done) { asio::async_write(socket_, request, done); }) ||
        !in_time([&](auto done) { asio::async_read(socket_, header_bytes, done); })) {
      return std::nullopt;
    }
    if (header.value_size > kMostStoreBytes) return std::nullopt;
    value.resize(header.value_size);
    if (!in_time([&](auto done) { asio::async_read(socket_, asio::buffer(value), done); }))
      return std::nullopt;
    return header.verb;
  }

  void tell(StoreVerb verb, int rank, std::string_view key, std::string value) {
    if (!ask(verb, rank, key, value))
      throw unreachable(has_launcher_, LKS_TIMEOUT, "it does not answer");
  }

  [[nodiscard]] static plugin::Error unreachable(bool has_launcher, lks_status code,
                                                 std::string_view why) {
    return {code, fmt::format("cannot reach {}: {}", has_launcher ? "the launcher" : "rank 0", why),
            has_launcher ? -1 : 0};
  }

 private:
  template <class Start>
  bool in_time(const Start& start) {
    const Failure failure = detail::in_time(context_, socket_, timeout_, start);
    if (failure && failure != asio::error::timed_out)
      throw unreachable(has_launcher_, LKS_PEER_FAILED,
                        failure == asio::error::eof ? "it has ended" : failure.message());
    return !failure;
  }

  const bool has_launcher_;
  const Seconds timeout_;
  asio::io_context context_{1};
  Socket socket_;
  os::OwnDescriptor kept_from_children_;
};

StoreClient::StoreClient(Settings job, std::shared_ptr<const Rendezvous> rendezvous,
                         std::vector<int> members, int generation)
    : settings_(std::move(job)),
      rendezvous_(std::move(rendezvous)),
      members_(std::move(members)),
      generation_(generation) {
  Placement& place = settings_.placement = rendezvous_->place;
  if (!members_.empty()) {
    place.rank = static_cast<int>(std::ranges::find(members_, place.rank) - members_.begin());
    place.world_size = static_cast<int>(members_.size());
  }
  if (place.world_size == 1) return;
  // Rank 0 may come later, and a listener may be too busy. But a local store that was there is gone
  // for good.
  const bool may_come = !rendezvous_->endpoints.empty() ||
                        (!rendezvous_->has_launcher && !rendezvous_->has_joined.test());
  const auto deadline = Clock::now() + settings_.timeout;
  Seconds pause(0.001);
  for (std::string obstacle; !join(obstacle); pause = std::min(2 * pause, Seconds(0.25))) {
    if (!may_come)
      throw Connection::unreachable(rendezvous_->has_launcher, LKS_PEER_FAILED, obstacle);
    if (Clock::now() >= deadline) {
      throw Connection::unreachable(
          rendezvous_->has_launcher, LKS_TIMEOUT,
          fmt::format("{}, after {:g} s", obstacle, settings_.timeout.count()));
    }
    std::this_thread::sleep_for(pause);
  }
  rendezvous_->has_joined.test_and_set();
}

bool StoreClient::join(std::string& obstacle) {
  const int socket = reach(*rendezvous_, settings_.timeout, obstacle);
  if (socket < 0) return false;
  connection_ = std::make_unique<Connection>(*rendezvous_, socket, settings_.timeout);
  obstacle = "it does not answer, or is still at an earlier program";
  std::string value = rendezvous_->has_joined.test() ? "again" : "";
  try {
    return connection_->ask(StoreVerb::join, rendezvous_->place.rank,
                            fmt::format("{}: {}", generation_,
                                        fmt::join(std::set(members_.begin(), members_.end()), " ")),
                            value) == StoreVerb::done;
  } catch (const plugin::Error&) {
    return false;
  }
}

StoreClient::~StoreClient() {
  connection_.reset();
  // This process may be about to end, and the store with it.
  if (rendezvous_->server)
    rendezvous_->server->wait_until_idle(std::min(settings_.timeout, Seconds(5)));
}

Ends StoreClient::ends() const { return connection_ ? connection_->ends() : Ends{}; }

std::vector<std::string> StoreClient::exchange(std::string_view key, std::string_view own) {
  put(key, own);
  std::vector<std::string> all(settings_.placement.world_size);
  for (int rank = 0; rank < std::ssize(all); ++rank) all[rank] = get(rank, key);
  return all;
}

void StoreClient::put(std::string_view key, std::string_view value) {
  if (connection_)
    connection_->tell(StoreVerb::put, in_job(settings_.placement.rank), key, std::string(value));
  own_.emplace(key, value);
}

const std::string& StoreClient::get(int rank, std::string_view key) {
  if (const auto own = own_.find(key); own != own_.end() && rank == settings_.placement.rank)
    return own->second;
  if (rank < 0 || rank >= settings_.placement.world_size || rank == settings_.placement.rank) {
    throw plugin::Error(LKS_INVALID_ARGUMENT,
                        fmt::format("rank {} will never put \"{}\" in the store", rank, key));
  }
  rank = in_job(rank);
  value_.clear();
  const auto reply = connection_->ask(StoreVerb::get, rank, key, value_);
  if (reply == StoreVerb::done) return value_;
  if (reply)
    throw plugin::Error(LKS_PEER_FAILED,
                        fmt::format("rank {} ended or failed before it had joined", rank), rank);
  throw plugin::Error(
      LKS_TIMEOUT,
      fmt::format("rank {} did not join within {:g} s. If it is only slow, raise LOCKSTEP_TIMEOUT.",
                  rank, settings_.timeout.count()),
      rank);
}

lks_store StoreClient::table() {
  return {
      .struct_size = sizeof(lks_store),
      .context = this,
      .put =
          [](void* self, const char* key, const void* value, uint64_t size, lks_error* error) {
            return plugin::guard(error, [&] {
              static_cast<StoreClient*>(self)->put(key, {static_cast<const char*>(value), size});
            });
          },
      .get =
          [](void* self, int32_t rank, const char* key, const void** value, uint64_t* size,
             lks_error* error) {
            return plugin::guard(error, [&] {
              const std::string& found = static_cast<StoreClient*>(self)->get(rank, key);
              *value = found.data();
              *size = found.size();
            });
          },
  };
}

void StoreClient::blame(const Rendezvous& rendezvous, int culprit) noexcept {
  if (culprit >= 0 && culprit != rendezvous.place.rank)
    Connection::report(rendezvous, StoreVerb::blame, std::to_string(culprit), "");
}

void StoreClient::heartbeat(const Rendezvous& rendezvous, const std::string& backend,
                            bool has_got_on, const std::string& activity) noexcept {
  Connection::report(rendezvous, StoreVerb::heartbeat, fmt::format("{:d}{}", has_got_on, backend),
                     activity);
}

void StoreClient::report_fault(const Rendezvous& rendezvous, const std::string& cause) noexcept {
  Connection::report(rendezvous, StoreVerb::fault, "", cause);
}

LauncherClient::LauncherClient(const Rendezvous& rendezvous, Seconds timeout)
    : rank_(rendezvous.place.rank) {
  std::string obstacle;
  const int socket = reach(rendezvous, timeout, obstacle);
  if (socket < 0) throw StoreClient::Connection::unreachable(true, LKS_PEER_FAILED, obstacle);
  connection_ = std::make_unique<StoreClient::Connection>(rendezvous, socket, timeout);
}

LauncherClient::~LauncherClient() = default;

std::string LauncherClient::call(std::string text) {
  if (connection_->ask(StoreVerb::call, rank_, "", text)) return text;
  throw StoreClient::Connection::unreachable(true, LKS_TIMEOUT, "it does not answer");
}

}  // namespace lockstep::detail
