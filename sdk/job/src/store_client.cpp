#include "store_client.hpp"

#include <boost/asio/io_context.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <fcntl.h>
#include <fmt/format.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <optional>

#include <lockstep/detail/store_server.hpp>
#include <lockstep/plugin/error.hpp>

#include "store_protocol.hpp"

namespace lockstep::detail {

namespace asio = boost::asio;
using Protocol = asio::local::stream_protocol;
using Failure = boost::system::error_code;

class StoreClient::Connection {
 public:
  explicit Connection(std::chrono::duration<double> timeout) : timeout_(timeout) {
    const char* address = std::getenv(kStoreVariable);
    if (address == nullptr || *address == '\0') {
      throw plugin::Error(LKS_FAILED,
                          "LOCKSTEP_WORLD_SIZE is above 1, but there is no launcher. Start the job "
                          "with `lockstep run`.");
    }
    socket_.open();
    fcntl(socket_.native_handle(), F_SETFD, FD_CLOEXEC);
    const Protocol::endpoint endpoint('\0' + std::string(address));
    if (!in_time([&](auto done) { socket_.async_connect(endpoint, done); }))
      throw silent_launcher();
  }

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
    value.resize(std::min(header.value_size, kMostStoreBytes));
    if (!in_time([&](auto done) { asio::async_read(socket_, asio::buffer(value), done); }))
      return std::nullopt;
    return header.verb;
  }

  void tell(StoreVerb verb, int rank, std::string_view key, std::string value) {
    if (!ask(verb, rank, key, value)) throw silent_launcher();
  }

  [[nodiscard]] plugin::Error silent_launcher() const {
    return {LKS_TIMEOUT, fmt::format("the launcher did not answer for {:g} s", timeout_.count())};
  }

 private:
  // Runs one asynchronous step. After a timeout, the connection is closed.
  template <class Start>
  bool in_time(const Start& start) {
    std::optional<Failure> outcome;
    start([&outcome](Failure failure, auto...) { outcome = failure; });
    context_.restart();
    context_.run_for(std::chrono::duration_cast<std::chrono::nanoseconds>(timeout_));
    if (!outcome) {
      socket_.close();
      context_.run();
      return false;
    }
    if (*outcome)
      throw plugin::Error(LKS_FAILED, "cannot reach the launcher: " + outcome->message());
    return true;
  }

  const std::chrono::duration<double> timeout_;
  asio::io_context context_{1};
  Protocol::socket socket_{context_};
};

StoreClient::StoreClient(const Settings& job, std::vector<int> members)
    : settings_(job), members_(std::move(members)) {
  if (!members_.empty()) {
    settings_.placement.rank =
        static_cast<int>(std::ranges::find(members_, job.placement.rank) - members_.begin());
    settings_.placement.world_size = static_cast<int>(members_.size());
  }
  if (settings_.placement.world_size == 1) return;
  connection_ = std::make_unique<Connection>(job.timeout);
  std::string holder;
  const auto reply = connection_->ask(StoreVerb::join, job.placement.rank,
                                      fmt::to_string(fmt::join(members_, " ")), holder);
  if (!reply) throw connection_->silent_launcher();
  if (reply == StoreVerb::taken) {
    throw plugin::Error(
        LKS_FAILED,
        fmt::format("process {} is rank {} already. A program that a rank starts must not have its "
                    "LOCKSTEP_RANK, LOCKSTEP_WORLD_SIZE and LOCKSTEP_LOCAL_ variables.",
                    holder, job.placement.rank));
  }
}

StoreClient::~StoreClient() = default;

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

void StoreClient::blame(const Settings& settings, int culprit) noexcept {
  if (culprit < 0 || culprit == settings.placement.rank) return;
  plugin::ErrorSlot ignored;  // The failure that led here is the one to report.
  plugin::guard(&ignored, [&] {
    Connection(std::chrono::seconds(1))
        .tell(StoreVerb::blame, settings.placement.rank, std::to_string(culprit), "");
  });
}

void StoreClient::pulse(const Settings& settings, bool has_got_on,
                        const std::string& activity) noexcept {
  plugin::ErrorSlot ignored;  // The launcher notices the silence.
  plugin::guard(&ignored, [&] {
    Connection(std::chrono::seconds(1))
        .tell(StoreVerb::pulse, settings.placement.rank,
              fmt::format("{:d}{}", has_got_on, settings.backend), activity);
  });
}

}  // namespace lockstep::detail
