#include "stream.hpp"

namespace lockstep::gpu {

Event::Event(Device& device) : device_(device) {
  const Scope scope(device_.context());
  check(GPU(EventCreateWithFlags)(&handle_, GPU(EventDisableTiming)), "cannot create an event");
}

Event::~Event() {
  const Scope scope(device_.context());
  ignore(GPU(EventDestroy)(handle_));
}

bool Event::complete() {
  const Scope scope(device_.context());
  const Status status = GPU(EventQuery)(handle_);
  if (status == GPU(ErrorNotReady)) {
    ignore(status);
    if (Clock::now() < device_.abort_deadline()->load()) return false;
    throw plugin::Error::lost_device("a collective still holds the device after it was aborted");
  }
  check(status, "the device has failed");
  if (!checks_.empty()) device_.range_checks().settle(checks_);
  return true;
}

Stream::Stream(Device& device, int role) : device_(device) {
  const Scope scope(context());
  const char* action = "cannot create a stream";
  int lowest = 0;
  int highest = 0;
  check(GPU(DeviceGetStreamPriorityRange)(&lowest, &highest), action);
  // None waits for the user's default stream. A collective goes first, since its peers wait for it.
  check(GPU(StreamCreateWithPriority)(&handle_, GPU(StreamNonBlocking),
                                      role == LKS_STREAM_COMMUNICATION ? highest : 0),
        action);
  is_owned_ = true;
  if (role != LKS_STREAM_COMPUTE) return;
  try {
    scratch_ = std::make_unique<Scratch>(context(), kScratchBytes, action);
    if (vendor::Blas::is_chosen(device.host())) {
      blas_ = std::make_unique<vendor::Blas>(device.host(), handle_);
    } else {
      graphs_ = std::make_unique<Graphs>(handle_);
    }
  } catch (...) {
    release();
    throw;
  }
}

Stream::~Stream() { release(); }

void Stream::release() noexcept {
  if (!is_owned_) return;
  const Scope scope(context());
  blas_.reset();
  graphs_.reset();
  ignore(GPU(StreamDestroy)(handle_));
}

void Stream::upload(lks_buffer to, const void* from, std::uint64_t bytes) {
  const Scope scope(context());
  check(GPU(MemcpyAsync)(Pointer(to).as(), from, bytes, GPU(MemcpyHostToDevice), handle_),
        "cannot copy");
}

void Stream::download(void* to, lks_buffer from, std::uint64_t bytes) {
  const Scope scope(context());
  check(GPU(MemcpyAsync)(to, Pointer(from).as(), bytes, GPU(MemcpyDeviceToHost), handle_),
        "cannot copy");
}

void Stream::copy(lks_buffer to, lks_buffer from, std::uint64_t bytes) {
  copy(Pointer(to).as(), Pointer(from).as(), bytes);
}

void Stream::copy(void* to, const void* from, std::uint64_t bytes) {
  if (to == from || bytes == 0) return;
  const Scope scope(context());
  check(GPU(MemcpyAsync)(to, from, bytes, GPU(MemcpyDeviceToDevice), handle_), "cannot copy");
}

void Stream::launch(Launch launch) {
  if (is_capturing_) return captured_.push_back(launch);
  const Scope scope(context());
  launch.run(handle_);
}

void Stream::capture_end() {
  if (!std::exchange(is_capturing_, false)) return;
  std::vector<Launch> launches = std::exchange(captured_, {});
  captured_.reserve(launches.size());
  const Scope scope(context());
  graphs_->launch(launches);
}

void Stream::record(plugin::Event& event) {
  if (before_record_) std::exchange(before_record_, nullptr)();
  auto& own = static_cast<Event&>(event);
  const Scope scope(context());
  check(GPU(EventRecord)(own.handle_, handle_), "the device refuses an event");
  own.checks_.swap(checks_);
}

void Stream::wait(plugin::Event& event) {
  const Scope scope(context());
  check(GPU(StreamWaitEvent)(handle_, static_cast<Event&>(event).handle_, 0),
        "the device refuses a wait");
}

OutOfRange* Stream::check_range(RangeCheck::Subject subject, std::int64_t bound) {
  checks_.push_back({device_.range_checks().take(), subject, bound});
  return checks_.back().record;
}

}  // namespace lockstep::gpu
