#include "membership.hpp"

#include <fmt/core.h>

#include <array>
#include <utility>

#include <lockstep/detail/backend.hpp>
#include <lockstep/plugin/call.hpp>
#include <lockstep/plugin/error.hpp>

#include "store_client.hpp"

namespace lockstep::detail {
namespace {

const lks_collectives& table_of(const Runtime& runtime) {
  if (const auto* table = find_extension<lks_collectives>(runtime, LKS_EXTENSION_COLLECTIVES))
    return *table;
  throw Error(ErrorCode::unsupported,
              fmt::format("the {} backend has no collectives", runtime.settings().backend));
}

// On an asynchronous device, all calls of all communicators share one stream, and so one order.
class DeviceTurn {
 public:
  explicit DeviceTurn(const Runtime& /*runtime*/) {}

  std::shared_ptr<const Buffer> get(const Runtime& runtime) const {
    const std::scoped_lock lock(mutex_);
    auto turn = turn_.lock();
    if (!turn) turn_ = turn = std::make_shared<const Buffer>(runtime.allocate(0));
    return turn;
  }

 private:
  mutable std::mutex mutex_;
  mutable std::weak_ptr<const Buffer> turn_;  // Guarded by mutex_.
};

Error shut_down() {
  return {ErrorCode::aborted, "collectives are not possible once the Env has shut down"};
}

}  // namespace

// One collective, from its submission to its end.
class Membership::Exchange final : public Task {
 public:
  struct Plan {
    std::shared_ptr<Membership> membership;
    lks_collective collective;
    int inputs;
    int output;
  };

  explicit Exchange(Plan plan) : plan_(std::move(plan)) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  ~Exchange() override {
    if (request_ != nullptr) plan_.membership->finish(request_);
  }

  Progress step(const Context& context) override {
    if (request_ == nullptr) start(context);
    std::int32_t state = LKS_REQUEST_WAITING;
    plugin::ErrorSlot error;
    error.code = plan_.membership->table_.request_test(request_, &state, &error);
    if (error.code != LKS_OK) plan_.membership->fail(error);
    return static_cast<Progress>(state);
  }

  void idle(std::chrono::nanoseconds limit) noexcept override {
    if (request_ != nullptr) plan_.membership->table_.request_wait(request_, limit.count());
  }

  // The peers would wait for a collective that this rank skips.
  void fail(const InstructionError& error) noexcept override {
    plan_.membership->abort(error.what());
  }

 private:
  void start(const Context& context) {
    if (plan_.inputs > 1) {
      for (const Binding& binding : context.bindings.first(plan_.inputs))
        inputs_.push_back(binding.device);
    }
    plan_.collective.inputs = plan_.inputs > 1 ? inputs_.data() : &context.bindings[0].device;
    if (plan_.output >= 0) plan_.collective.output = context.bindings[plan_.output].device;
    request_ = plan_.membership->start(context.stream, plan_.collective);
  }

  Plan plan_;
  std::vector<lks_buffer> inputs_;
  lks_request* request_ = nullptr;
};

Membership::Membership(const Runtime& runtime, const lks_store& store)
    : runtime_(runtime),
      table_(table_of(runtime)),
      asynchronous_((runtime.device().flags & LKS_DEVICE_ASYNCHRONOUS) != 0),
      turn_(asynchronous_ ? attachment<DeviceTurn>(runtime).get(runtime)
                          : std::make_shared<const Buffer>(runtime.allocate(0))) {
  const Settings& settings = runtime.settings();
  const lks_group group{sizeof(lks_group), settings.placement.rank, settings.placement.world_size,
                        settings.timeout.count(), &store};
  plugin::ErrorSlot error;
  error.code = table_.communicator_create(device_of(runtime), &group, &handle_, &error);
  if (error.code != LKS_OK) throw Error(error, "cannot join the job");
}

Membership::~Membership() {
  // An aborted Env releases nothing of an asynchronous device, which may be hung.
  if (!asynchronous_ || runtime_.phase() != Phase::aborted) leave();
}

const Buffer& Membership::turn_with(std::vector<Buffer>& turns, int peer) {
  turns.resize(runtime_.settings().placement.world_size);
  if (!turns[peer]) turns[peer] = runtime_.allocate(0);
  return turns[peer];
}

void Membership::submit(const lks_collective& collective, std::span<const Use> uses, int inputs,
                        int output) {
  const int kind = collective.kind;
  const std::string_view name = plugin::collective_name(kind);
  if (runtime_.phase() > Phase::closing) throw shut_down();
  if ((table_.kinds & LKS_BIT(kind)) == 0) {
    throw Error(ErrorCode::unsupported,
                fmt::format("the {} backend has no {}", runtime_.settings().backend, name));
  }
  const bool sends = !asynchronous_ && (kind == LKS_SEND || kind == LKS_SEND_RECEIVE);
  const bool receives = !asynchronous_ && (kind == LKS_RECEIVE || kind == LKS_SEND_RECEIVE);
  uses_.assign(uses.begin(), uses.end());
  if (sends) uses_.push_back({&turn_with(send_turns_, collective.to), Access::order});
  if (receives) uses_.push_back({&turn_with(receive_turns_, collective.from), Access::order});
  if (!sends && !receives) uses_.push_back({turn_.get(), Access::order});
  Exchange::Plan plan{shared_from_this(), collective, inputs, output};
  plan.collective.struct_size = sizeof(lks_collective);
  detail::submit(runtime_, {name, Lane::communication, uses_, TaskMaker::of<Exchange>(plan)});
}

void Membership::meet() {
  const Buffer outcome = runtime_.allocate(0);
  const Use use{&outcome, Access::write};
  lks_collective barrier{};
  barrier.kind = LKS_BARRIER;
  submit(barrier, {&use, 1}, 0, -1);
  runtime_.wait(outcome);
}

lks_request* Membership::start(lks_stream* stream, const lks_collective& collective) {
  lks_request* request = nullptr;
  plugin::ErrorSlot error;
  {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    if (handle_ == nullptr) throw shut_down();
    error.code = table_.request_start(handle_, stream, &collective, &request, &error);
    if (error.code == LKS_OK) ++open_requests_;
  }
  if (error.code != LKS_OK) fail(error);
  return request;
}

void Membership::finish(lks_request* request) noexcept {
  const std::scoped_lock lock(mutex_);
  table_.request_destroy(request);
  --open_requests_;
}

void Membership::fail(const lks_error& error) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) {
    failure_ = std::make_exception_ptr(Error(error, ""));
    StoreClient::blame(runtime_.settings(), error.rank);
  }
  std::rethrow_exception(failure_);
}

void Membership::abort(const char* cause) noexcept {
  const std::scoped_lock lock(mutex_);
  if (handle_ != nullptr) table_.communicator_abort(handle_, cause);
}

void Membership::leave() noexcept {
  const std::scoped_lock lock(mutex_);
  // A request that another thread has slipped in keeps the handle until the destructor.
  if (handle_ != nullptr && open_requests_ == 0)
    table_.communicator_destroy(std::exchange(handle_, nullptr));
}

}  // namespace lockstep::detail
