// The parts of Boost.Asio that Lockstep uses.
#pragma once

#include <utility>  // Boost 1.74 uses std::exchange without it.
// Hence these come second.
#include <boost/asio/basic_socket_acceptor.hpp>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>

#include <chrono>
#include <optional>
#include <thread>

#include <lockstep/os/blocked_signals.hpp>

namespace lockstep::detail {

namespace asio = boost::asio;
using Socket = asio::generic::stream_protocol::socket;
using Failure = boost::system::error_code;

// Takes over a connected socket of any family.
inline Socket adopt(asio::io_context& context, int descriptor) {
  return {context, asio::generic::stream_protocol(AF_UNSPEC, 0), descriptor};
}

// Runs a context on a thread that gets no signal, and stops it at its own end. So it comes after
// all that the handlers use.
class ContextThread {
 public:
  explicit ContextThread(asio::io_context& context) : context_(context) {
    const os::BlockedSignals blocked;
    thread_ = std::jthread([&context] { context.run(); });
  }
  ContextThread(const ContextThread&) = delete;
  ContextThread& operator=(const ContextThread&) = delete;
  ~ContextThread() { context_.stop(); }

 private:
  asio::io_context& context_;
  std::jthread thread_;
};

// Runs one asynchronous step on a context that has nothing else to do. If that takes too long, the
// socket is closed and the result is asio::error::timed_out.
template <class Start>
Failure in_time(asio::io_context& context, Socket& socket, std::chrono::duration<double> limit,
                const Start& start) {
  std::optional<Failure> outcome;
  start([&outcome](Failure failure, auto...) { outcome = failure; });
  context.restart();
  context.run_for(std::chrono::duration_cast<std::chrono::nanoseconds>(limit));
  if (outcome) return *outcome;
  socket.close();
  context.run();
  return asio::error::timed_out;
}

}  // namespace lockstep::detail
