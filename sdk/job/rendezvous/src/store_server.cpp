#include <fmt/format.h>

#include <atomic>
#include <charconv>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <tuple>
#include <vector>

#include <lockstep/error.hpp>
#include <lockstep/os/endpoint.hpp>
#include <lockstep/os/own_descriptor.hpp>
#include <lockstep/rendezvous/asio.hpp>
#include <lockstep/rendezvous/store_server.hpp>
#include <lockstep/rendezvous/tcp_listener.hpp>

#include "local_socket.hpp"
#include "store_protocol.hpp"

namespace lockstep::detail {

// All but the reports belongs to its thread.
class StoreServer::Service {
 public:
  Service(int ranks, std::string name, Owner owner)
      : name_(std::move(name)), owner_(owner), ranks_(ranks) {
    const int listener = listen_locally(name_);
    if (listener < 0)
      throw Error(ErrorCode::failed,
                  "cannot open the job's store: " + std::generic_category().message(errno));
    acceptor_.assign({AF_UNIX, 0}, listener);
    kept_from_children_.borrow(listener);
    accept();
    thread_.emplace(context_);
  }

  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;

  ~Service() { listener_.reset(); }

  int listen(const os::Endpoint& where, const std::string& token) {
    const auto admit = [this](int socket) {
      asio::post(context_, [this, client = std::make_shared<Client>(adopt(context_, socket))] {
        read_request(client);
      });
    };
    return listener_.emplace(where, Credentials{name_, token}, admit).port();
  }

  void mark_ended(int rank) {
    asio::post(context_, [this, rank] {
      ranks_.at(rank).ended = true;
      answer_gets();
    });
  }

  void add_rank() {
    asio::post(context_, [this] { ranks_.emplace_back(); });
  }

  void answer(std::uint64_t caller, std::string text) {
    asio::post(context_, [this, caller, text = std::move(text)] {
      if (const auto entry = callers_.extract(caller)) reply(entry.mapped(), StoreVerb::done, text);
    });
  }

  // What the ranks have said of themselves.
  struct Reports {
    std::map<int, int> culprits;
    std::map<int, std::string> faults;
    std::deque<Call> calls;
    std::function<void()> notify;
    std::map<int, Heartbeat> heartbeats;
    std::chrono::steady_clock::time_point progress;
    std::string backend;
  };

  template <class Function>
  auto with_reports(const Function& function) {
    const std::scoped_lock lock(mutex_);
    return function(reports_);
  }

  std::atomic<std::size_t> open_joins = 0;

 private:
  using Join = std::pair<std::string, std::uint64_t>;  // A group, and the number of the join.

  struct Client {
    explicit Client(Socket given) : socket(std::move(given)) {
      kept_from_children.borrow(socket.native_handle());
    }

    Socket socket;
    os::OwnDescriptor kept_from_children;
    int rank = -1;
    Join join;
    StoreHeader header{};  // Of the request, and then of its reply.
    std::string body;      // Likewise.
    char peeked = 0;
    std::optional<Call> call;  // Its latest, with no text.
  };
  using ClientPtr = std::shared_ptr<Client>;

  struct Rank {
    std::map<std::string, std::uint64_t> joins;  // By group.
    std::set<Join> open_joins;
    bool has_joined = false;
    bool ended = false;
  };

  [[nodiscard]] bool is_rank(int rank) const {
    return rank >= 0 && std::cmp_less(rank, ranks_.size());
  }

  // Of a rank's Envs, one that has work pending says more than one that has none.
  static void note_heartbeat(Reports& reports, int rank, const std::string& key,
                             const std::string& activity) {
    Heartbeat& heartbeat = reports.heartbeats[rank];
    heartbeat.time = std::chrono::steady_clock::now();
    if (key[0] == '1') reports.progress = heartbeat.time;
    if (!activity.empty() || heartbeat.backend == key.substr(1))
      heartbeat = {heartbeat.time, activity, key.substr(1)};
  }

  // NOLINTBEGIN(misc-no-recursion): each handler runs after the call that started it has returned.
  void accept() {
    acceptor_.async_accept([this](Failure failure, Socket socket) {
      if (failure) {  // Out of descriptors, most likely, until some client leaves.
        retry_.expires_after(std::chrono::milliseconds(50));
        return retry_.async_wait([this](Failure) { accept(); });
      }
      accept();
      if (own_process_at(socket.native_handle()) >= 0)
        read_request(std::make_shared<Client>(std::move(socket)));
    });
  }

  void read_request(const ClientPtr& client) {
    const auto read_body = [this, client](Failure failure, std::size_t) {
      const StoreHeader& header = client->header;
      if (failure || header.key_size > kMostStoreBytes || header.value_size > kMostStoreBytes)
        return drop(*client);
      client->body.resize(header.key_size + header.value_size);
      asio::async_read(client->socket, asio::buffer(client->body),
                       [this, client](Failure cut_off, std::size_t) {
                         if (cut_off || !serve(client)) drop(*client);
                       });
    };
    asio::async_read(client->socket, asio::buffer(&client->header, sizeof(StoreHeader)), read_body);
  }

  // False if the request makes no sense.
  bool serve(const ClientPtr& client) {
    const StoreHeader request = client->header;
    const std::string key = client->body.substr(0, request.key_size);
    const bool joined = client->rank >= 0;
    if (!is_rank(request.rank)) return false;
    if (request.verb == StoreVerb::join && !joined) {
      Rank& rank = ranks_[request.rank];
      if (owner_ == Owner::rank_zero && request.value_size == 0 && rank.has_joined) {
        reply(client, StoreVerb::gone, "");
        return true;
      }
      rank.has_joined = true;
      ++open_joins;
      client->rank = request.rank;
      client->join = {key, rank.joins[key]++};
      rank.open_joins.insert(client->join);
    } else if (request.verb == StoreVerb::heartbeat && !key.empty()) {
      with_reports([&](Reports& reports) {
        note_heartbeat(reports, request.rank, key, client->body.substr(request.key_size));
      });
    } else if (request.verb == StoreVerb::put && joined) {
      values_[{client->join, client->rank, key}] = client->body.substr(request.key_size);
      // A job on an accelerator may also join with the cpu backend.
      if (key == "backend" && client->body.substr(request.key_size) != "cpu")
        with_reports(
            [&](Reports& reports) { reports.backend = client->body.substr(request.key_size); });
    } else if (request.verb == StoreVerb::get && joined) {
      wait_for_value(client);
    } else if (request.verb == StoreVerb::blame) {
      int culprit = -1;
      std::from_chars(key.data(), key.data() + key.size(), culprit);
      if (is_rank(culprit))
        with_reports([&](Reports& reports) { reports.culprits[request.rank] = culprit; });
    } else if (request.verb == StoreVerb::fault) {
      with_reports([&](Reports& reports) { reports.faults.emplace(request.rank, client->body); });
    } else {
      return request.verb == StoreVerb::call && !client->body.empty() && keep_call(client);
    }
    if (request.verb != StoreVerb::get) reply(client, StoreVerb::done, "");
    answer_gets();
    return true;
  }

  bool keep_call(const ClientPtr& client) {
    const Call call{client->call ? client->call->caller : ++latest_caller_, client->header.rank,
                    ""};
    if (!pass_on({call.caller, call.rank, client->body})) return false;
    client->call = call;
    callers_[call.caller] = client;
    return true;
  }

  bool pass_on(Call call) {
    return with_reports([&](Reports& reports) {
      if (!reports.notify) return false;
      if (reports.calls.empty()) reports.notify();
      reports.calls.push_back(std::move(call));
      return true;
    });
  }

  void wait_for_value(const ClientPtr& client) {
    waiting_.insert(client);
    // A client sends nothing while it waits, so this read ends only if it has closed, or at the
    // reply.
    client->socket.async_receive(
        asio::buffer(&client->peeked, 1), Socket::message_peek,
        [this, client](Failure failure, std::size_t) {
          if (failure && failure != asio::error::operation_aborted && waiting_.erase(client) > 0)
            drop(*client);
        });
  }

  void answer_gets() {
    std::erase_if(waiting_, [this](const ClientPtr& client) {
      Rank& owner = ranks_[client->header.rank];
      const auto value = values_.find({client->join, client->header.rank, client->body});
      const bool may_come = client->join.second < owner.joins[client->join.first]
                                ? owner.open_joins.contains(client->join)
                                : !owner.ended;
      if (value == values_.end() && may_come) return false;
      Failure ignored;
      std::ignore = client->socket.cancel(ignored);
      reply(client, value != values_.end() ? StoreVerb::done : StoreVerb::gone,
            value != values_.end() ? value->second : "");
      return true;
    });
  }

  void reply(const ClientPtr& client, StoreVerb verb, const std::string& value) {
    client->header = {verb, 0, 0, static_cast<std::uint32_t>(value.size())};
    client->body = value;
    const std::array parts{asio::buffer(&client->header, sizeof(StoreHeader)),
                           asio::buffer(client->body)};
    asio::async_write(client->socket, parts, [this, client](Failure failure, std::size_t) {
      if (failure) return drop(*client);
      read_request(client);
    });
  }

  void drop(const Client& client) {
    if (client.call) pass_on(*client.call);
    if (client.rank < 0) return;
    open_joins -= ranks_[client.rank].open_joins.erase(client.join);
    answer_gets();
  }
  // NOLINTEND(misc-no-recursion)

  const std::string name_;
  const Owner owner_;
  asio::io_context context_{1};
  asio::basic_socket_acceptor<asio::generic::stream_protocol> acceptor_{context_};
  os::OwnDescriptor kept_from_children_;
  std::optional<TcpListener> listener_;
  asio::steady_timer retry_{context_};
  std::vector<Rank> ranks_;
  std::map<std::tuple<Join, int, std::string>, std::string> values_;  // By join, rank and key.
  std::set<ClientPtr> waiting_;
  std::map<std::uint64_t, ClientPtr> callers_;  // Those that wait for an answer.
  std::uint64_t latest_caller_ = 0;

  std::mutex mutex_;
  Reports reports_;  // Guarded by mutex_.

  std::optional<ContextThread> thread_;
};

StoreServer::StoreServer(int ranks, const std::string& name, Owner owner)
    : service_(std::make_unique<Service>(ranks, name, owner)) {}

StoreServer::~StoreServer() = default;

int StoreServer::listen(const os::Endpoint& where, const std::string& token) {
  return service_->listen(where, token);
}

void StoreServer::wait_until_idle(std::chrono::duration<double> limit) const {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (service_->open_joins > 0 && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::microseconds(200));
}

void StoreServer::mark_ended(int rank) { service_->mark_ended(rank); }

void StoreServer::add_rank() { service_->add_rank(); }

void StoreServer::forget_culprits() {
  service_->with_reports([](auto& reports) { reports.culprits.clear(); });
}

std::optional<std::string> StoreServer::fault_of(int rank) const {
  return service_->with_reports([&](auto& reports) {
    return reports.faults.contains(rank) ? std::optional(reports.faults[rank]) : std::nullopt;
  });
}

void StoreServer::allow_calls(std::function<void()> notify) {
  service_->with_reports([&](auto& reports) { reports.notify = std::move(notify); });
}

std::optional<StoreServer::Call> StoreServer::take_call() {
  return service_->with_reports([](auto& reports) -> std::optional<Call> {
    if (reports.calls.empty()) return std::nullopt;
    Call first = std::move(reports.calls.front());
    reports.calls.pop_front();
    return first;
  });
}

void StoreServer::answer(std::uint64_t caller, std::string text) {
  service_->answer(caller, std::move(text));
}

std::optional<int> StoreServer::culprit_of(int rank) const {
  return service_->with_reports([&](auto& reports) {
    return reports.culprits.contains(rank) ? std::optional(reports.culprits[rank]) : std::nullopt;
  });
}

std::optional<StoreServer::Heartbeat> StoreServer::latest_heartbeat(int rank) const {
  return service_->with_reports([&](auto& reports) {
    return reports.heartbeats.contains(rank) ? std::optional(reports.heartbeats[rank])
                                             : std::nullopt;
  });
}

std::chrono::steady_clock::time_point StoreServer::latest_progress() const {
  return service_->with_reports([](auto& reports) { return reports.progress; });
}

std::string StoreServer::backend() const {
  return service_->with_reports([](auto& reports) { return reports.backend; });
}

}  // namespace lockstep::detail
