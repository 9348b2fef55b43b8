#include "collectives/channel.hpp"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <utility>

#include <lockstep/detail/backend.hpp>
#include <lockstep/plugin/error.hpp>

namespace lockstep::detail {

Error shut_down() {
  return {ErrorCode::aborted, "collectives are not possible once the Env has shut down"};
}

Channel::Channel(const Runtime& owner, StoreClient& store, const Topology& topology)
    : owner_(owner) {
  const auto& table = tables_of(owner).collectives;
  if (!table) {
    throw Error(ErrorCode::failed,
                "the " + owner.settings().backend + " backend has no collectives");
  }
  table_ = *table;
  const Settings& job = store.settings();
  const lks_store entries = store.table();
  const lks_group group{sizeof(lks_group),       job.placement.rank, job.placement.world_size,
                        job.timeout.count(),     &entries,           topology.hosts.data(),
                        topology.address.c_str()};
  call("", table_.communicator_create, device_of(owner), &group, &handle_);
}

Channel::~Channel() {
  // An aborted Env releases nothing of an asynchronous device, which may be hung.
  if (!is_asynchronous(owner_) || owner_.phase() != Phase::aborted) leave();
}

void Channel::check() {
  const std::scoped_lock lock(mutex_);
  if (handle_ != nullptr && table_.communicator_check != nullptr) {
    call("", table_.communicator_check, handle_);
  }
}

void Channel::abort(const char* cause) noexcept {
  const std::scoped_lock lock(mutex_);
  if (handle_ != nullptr) table_.communicator_abort(handle_, cause);
}

void Channel::leave() noexcept {
  const std::scoped_lock lock(mutex_);
  // A request that another thread has slipped in keeps the handle until the destructor.
  if (handle_ != nullptr && open_requests_ == 0) {
    table_.communicator_destroy(std::exchange(handle_, nullptr));
  }
}

Channel::Request::Request(Channel& channel, const lks_collective& collective) : channel_(channel) {
  const std::scoped_lock lock(channel.mutex_);
  if (channel.handle_ == nullptr) throw shut_down();
  call("", channel.table_.request_start, channel.handle_,
       stream_of(channel.owner_, Lane::communication), &collective, &handle_);
  ++channel.open_requests_;
}

Channel::Request::~Request() {
  const std::scoped_lock lock(channel_.mutex_);
  channel_.table_.request_destroy(handle_);
  --channel_.open_requests_;
}

Progress Channel::Request::test() {
  std::int32_t state = LKS_REQUEST_WAITING;
  call("", channel_.table_.request_test, handle_, &state);
  return static_cast<Progress>(state);
}

void Channel::Request::wait(std::chrono::nanoseconds limit) noexcept {
  channel_.table_.request_wait(handle_, limit.count());
}

}  // namespace lockstep::detail
