// TCP connections whose two ends have shown each other that they belong to one job.
//
// Protocol. The caller sends a greeting, its job and a nonce, and the listener a nonce of its own.
// Each then proves with an HMAC of the two that it has the token, which itself never travels.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <lockstep/os/endpoint.hpp>

namespace lockstep::detail {

struct Credentials {
  std::string job;  // No secret. It tells apart jobs and attempts that have one token.
  std::string token;
};

// Listens on a thread of its own, and drops every connection that does not prove itself in time.
class TcpListener {
 public:
  // A host that is a name, or empty, stands for all of this host's addresses, since a name often
  // means loopback at home. Port 0 is any. `admit` is called on that thread, and owns the socket.
  TcpListener(const os::Endpoint& where, Credentials credentials,
              std::function<void(int socket)> admit);
  TcpListener(const TcpListener&) = delete;
  TcpListener& operator=(const TcpListener&) = delete;
  ~TcpListener();

  [[nodiscard]] int port() const;

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

// A socket that the caller owns, or -1 with the reason in `obstacle` if another try may do better.
// Throws ErrorCode::invalid_setting if the tokens differ.
[[nodiscard]] int dial(const os::Endpoint& where, const Credentials& credentials,
                       std::chrono::duration<double> limit, std::string& obstacle);

}  // namespace lockstep::detail
