// A rank's place in one communicator: the plugin's handle, and the order of its calls.
#pragma once

#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include <lockstep/plugin/abi.h>
#include <lockstep/runtime.hpp>

namespace lockstep::detail {

class Membership : public std::enable_shared_from_this<Membership> {
 public:
  // Called by all ranks together.
  Membership(const Runtime& runtime, const lks_store& store);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  ~Membership();

  [[nodiscard]] const Runtime& runtime() const noexcept { return runtime_; }

  // Submits a collective after the earlier ones that it must follow. The first `inputs` uses are
  // its inputs, and the one at `output`, if there is one, is its output. One thread at a time.
  void submit(const lks_collective& collective, std::span<const Use> uses, int inputs, int output);

  // Submits a barrier and waits for it.
  void meet();

  // Thread-safe, and harmless when repeated.
  void abort(const char* cause) noexcept;
  void leave() noexcept;

 private:
  class Exchange;

  [[nodiscard]] const Buffer& turn_with(std::vector<Buffer>& turns, int peer);
  [[nodiscard]] lks_request* start(lks_stream* stream, const lks_collective& collective);
  void finish(lks_request* request) noexcept;
  [[noreturn]] void fail(const lks_error& error);

  const Runtime runtime_;
  const lks_collectives& table_;
  const bool asynchronous_;

  // Empty buffers that only put instructions in order.
  const std::shared_ptr<const Buffer> turn_;
  std::vector<Buffer> send_turns_;  // By peer, made at first use.
  std::vector<Buffer> receive_turns_;
  std::vector<Use> uses_;

  std::mutex mutex_;                    // Guards the rest.
  lks_communicator* handle_ = nullptr;  // Null once this rank has left.
  int open_requests_ = 0;
  std::exception_ptr failure_;  // Later calls share it, so that it is reported once.
};

}  // namespace lockstep::detail
