#include <lockstep/rendezvous/asio.hpp>
#include <lockstep/rendezvous/tcp_listener.hpp>
// Hence this comes second.
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <fmt/format.h>
#include <sodium.h>

#include <array>
#include <list>

#include <lockstep/error.hpp>
#include <lockstep/os/endpoint.hpp>
#include <lockstep/os/own_descriptor.hpp>
#include <lockstep/rendezvous/token.hpp>

namespace lockstep::detail {
namespace {

using Tcp = asio::ip::tcp;

// All messages are text of a fixed length.
constexpr std::string_view kGreeting = "lockstep 1\n";
constexpr std::size_t kWord = 32;
constexpr std::size_t kProof = crypto_auth_hmacsha256_BYTES;

std::string opening_of(const Credentials& credentials) {
  return std::string(kGreeting) + digest_of(credentials.job);
}

std::string proof_of(const Credentials& credentials, std::string_view side,
                     std::string_view nonces) {
  const std::string text = fmt::format("{}{}{}", side, nonces, credentials.job);
  const auto bytes = [](const std::string& of) {
    return reinterpret_cast<const unsigned char*>(of.data());
  };
  crypto_auth_hmacsha256_state state{};
  crypto_auth_hmacsha256_init(&state, bytes(credentials.token), credentials.token.size());
  crypto_auth_hmacsha256_update(&state, bytes(text), text.size());
  std::string proof(kProof, '\0');
  crypto_auth_hmacsha256_final(&state, reinterpret_cast<unsigned char*>(proof.data()));
  return proof;
}

bool is_same_proof(const std::string& one, const std::string& other) {
  return sodium_memcmp(one.data(), other.data(), kProof) == 0;
}

template <class AnySocket>
int hand_over(AnySocket& socket) {
  Failure ignored;
  std::ignore = socket.set_option(Tcp::no_delay(true), ignored);
  return socket.release();
}

}  // namespace

class TcpListener::Service {
 public:
  Service(const os::Endpoint& where, Credentials credentials, std::function<void(int)> admit)
      : credentials_(std::move(credentials)), admit_(std::move(admit)) {
    Failure is_name;
    const auto address =
        asio::ip::make_address(where.host == "localhost" ? "127.0.0.1" : where.host, is_name);
    const auto number = static_cast<std::uint16_t>(where.port);
    Failure failure =
        listen(is_name ? Tcp::endpoint(Tcp::v6(), number) : Tcp::endpoint(address, number));
    if (is_name && failure && failure != asio::error::address_in_use)
      failure = listen({Tcp::v4(), number});
    if (failure) {
      throw Error(
          ErrorCode::invalid_setting,
          fmt::format(
              "cannot listen at {}: {}. The address must be one of this host, with a free port.",
              where.text(), failure.message()));
    }
    port = acceptor_.local_endpoint().port();
    kept_from_children_.borrow(acceptor_.native_handle());
    accept();
    thread_.emplace(context_);
  }

  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;

  int port = 0;

 private:
  // So many strangers cannot use up the descriptors, and a rank that is pushed out tries again.
  static constexpr std::size_t kMostCallers = 128;
  static constexpr std::chrono::seconds kPatience{10};

  struct Caller {
    explicit Caller(Tcp::socket given)
        : socket(std::move(given)), timer(socket.get_executor(), kPatience) {
      kept_from_children.borrow(socket.native_handle());
    }

    Tcp::socket socket;
    asio::steady_timer timer;
    os::OwnDescriptor kept_from_children;
    std::string heard;
    std::string said;
  };
  using CallerPtr = std::shared_ptr<Caller>;

  Failure listen(const Tcp::endpoint& endpoint) try {
    acceptor_ = Tcp::acceptor(context_, endpoint.protocol());
    acceptor_.set_option(Tcp::acceptor::reuse_address(true));
    if (endpoint.address().is_v6()) acceptor_.set_option(asio::ip::v6_only(false));
    acceptor_.bind(endpoint);
    acceptor_.listen();
    return {};
  } catch (const boost::system::system_error& error) {
    return error.code();
  }

  void accept() {  // NOLINT(misc-no-recursion): the handler runs after this call has returned.
    acceptor_.async_accept([this](Failure failure, Tcp::socket socket) {
      if (!callers_.empty() && (failure || callers_.size() >= kMostCallers))
        drop(CallerPtr(callers_.front()));
      if (failure) {
        retry_.expires_after(std::chrono::milliseconds(50));
        return retry_.async_wait([this](Failure) { accept(); });
      }
      accept();
      question(callers_.emplace_back(std::make_shared<Caller>(std::move(socket))));
    });
  }

  // Says something, and then hears exactly so many bytes.
  template <class Next>
  void converse(const CallerPtr& caller, std::string say, std::size_t hear, const Next& next) {
    caller->said = std::move(say);
    caller->heard.resize(hear);
    asio::async_write(caller->socket, asio::buffer(caller->said), [=, this](Failure, std::size_t) {
      asio::async_read(caller->socket, asio::buffer(caller->heard),
                       [=, this](Failure failure, std::size_t) {
                         if (failure || !caller->socket.is_open()) return drop(caller);
                         next();
                       });
    });
  }

  void question(const CallerPtr& caller) {
    caller->timer.async_wait([this, caller](Failure) { drop(caller); });
    const std::string opening = opening_of(credentials_);
    converse(caller, "", opening.size() + kWord, [=, this] {
      if (!caller->heard.starts_with(opening)) return drop(caller);
      const std::string nonces = caller->heard.substr(opening.size()) + random_word();
      converse(caller, nonces.substr(kWord), kProof, [=, this] {
        const bool is_right =
            is_same_proof(caller->heard, proof_of(credentials_, "caller", nonces));
        converse(caller,
                 is_right ? proof_of(credentials_, "listener", nonces) : std::string(kProof, '\0'),
                 0, [=, this] {
                   if (is_right) admit_(hand_over(caller->socket));
                   drop(caller);
                 });
      });
    });
  }

  void drop(const CallerPtr& caller) {
    Failure ignored;
    std::ignore = caller->socket.close(ignored);
    caller->timer.cancel();
    callers_.remove(caller);
  }

  const Credentials credentials_;
  const std::function<void(int)> admit_;
  asio::io_context context_{1};
  Tcp::acceptor acceptor_{context_};
  os::OwnDescriptor kept_from_children_;
  asio::steady_timer retry_{context_};
  std::list<CallerPtr> callers_;
  std::optional<ContextThread> thread_;
};

TcpListener::TcpListener(const os::Endpoint& where, Credentials credentials,
                         std::function<void(int)> admit)
    : service_(std::make_unique<Service>(where, std::move(credentials), std::move(admit))) {}

TcpListener::~TcpListener() = default;

int TcpListener::port() const { return service_->port; }

int dial(const os::Endpoint& where, const Credentials& credentials,
         std::chrono::duration<double> limit, std::string& obstacle) {
  asio::io_context context{1};
  Failure failure;
  const auto found = Tcp::resolver(context).resolve(where.host, std::to_string(where.port),
                                                    Tcp::resolver::numeric_service, failure);
  obstacle = failure.message();
  for (const auto& each : found) {
    Socket socket(context);
    const auto step = [&](const auto& start) {
      if (!failure) failure = in_time(context, socket, limit, start);
    };
    const auto converse = [&](const std::string& say, std::size_t hear) {
      std::string heard(hear, '\0');
      step([&](auto done) { asio::async_write(socket, asio::buffer(say), done); });
      step([&](auto done) { asio::async_read(socket, asio::buffer(heard), done); });
      return heard;
    };
    failure.clear();
    step([&](auto done) { socket.async_connect(each.endpoint(), done); });
    obstacle = failure ? failure.message() : "what listens there is not this job";
    if (failure) continue;
    fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
    std::string nonces = random_word();
    nonces += converse(opening_of(credentials) + nonces, kWord);
    const std::string proof = converse(proof_of(credentials, "caller", nonces), kProof);
    if (failure) continue;
    if (is_same_proof(proof, proof_of(credentials, "listener", nonces))) return hand_over(socket);
    if (proof != std::string(kProof, '\0')) continue;
    throw Error(
        ErrorCode::invalid_setting,
        fmt::format(
            "the job at {} has another token. Give all hosts the same LOCKSTEP_TOKEN, or the "
            "same ~/.config/lockstep/token.",
            where.text()));
  }
  return -1;
}

}  // namespace lockstep::detail
