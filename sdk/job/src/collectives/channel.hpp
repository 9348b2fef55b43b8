// A plugin's communicator, with its errors as exceptions.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>

#include <lockstep/rendezvous/topology.hpp>
#include <lockstep/runtime.hpp>

namespace lockstep::detail {

// Thread-safe, but only the poller uses requests.
class Channel {
 public:
  class Request {
   public:
    Request(Channel& channel, const lks_collective& collective);
    Request(const Request&) = delete;
    Request& operator=(const Request&) = delete;
    ~Request();

    [[nodiscard]] Progress test();
    void wait(std::chrono::nanoseconds limit) noexcept;

   private:
    Channel& channel_;
    lks_request* handle_ = nullptr;
  };

  // Called by all ranks of the job together. The communicator is one of the owner's backend.
  Channel(const Runtime& owner, StoreClient& store, const Topology& topology);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  [[nodiscard]] const Runtime& owner() const noexcept { return owner_; }
  [[nodiscard]] bool has(int kind) const noexcept { return (table_.kinds & LKS_BIT(kind)) != 0; }

  // Throws if the communicator has failed, or a peer has died.
  void check();

  // Both are harmless when repeated.
  void abort(const char* cause) noexcept;
  void leave() noexcept;

 private:
  const Runtime owner_;
  lks_collectives table_{};

  std::mutex mutex_;                    // Guards the rest.
  lks_communicator* handle_ = nullptr;  // Null once this rank has left.
  int open_requests_ = 0;
};

// What a collective gets once its Env has shut down.
[[nodiscard]] Error shut_down();

}  // namespace lockstep::detail
