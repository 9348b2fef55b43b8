#include "exchanges.hpp"

#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include <lockstep/detail/backend.hpp>
#include <lockstep/plugin/call.hpp>

namespace lockstep::detail {
namespace {

using Clock = std::chrono::steady_clock;
using plugin::Call;

// Lends the host's memory to the cpu backend.
class Loans {
 public:
  explicit Loans(const Runtime& cpu)
      : device_(device_of(cpu)),
        table_(find_extension<lks_foreign_memory>(cpu, LKS_EXTENSION_FOREIGN_MEMORY)) {}
  Loans(const Loans&) = delete;
  Loans& operator=(const Loans&) = delete;
  ~Loans() {
    for (lks_memory* memory : lent_) table_->unwrap(device_, memory);
  }

  [[nodiscard]] lks_buffer lend(void* address, std::size_t bytes) {
    lks_memory* memory = nullptr;
    if (bytes > 0) {
      call("", table_->wrap, device_, address, bytes, &memory);
      lent_.push_back(memory);
    }
    return {memory, 0};
  }

 private:
  lks_device* const device_;
  const lks_foreign_memory* const table_;
  std::vector<lks_memory*> lent_;
};

class Direct : public Task {
 public:
  explicit Direct(Plan given) : plan(std::move(given)) {}

  Progress step(const Context& context) final {
    if (!request) plan.membership->check_not_failed();
    try {
      return advance(context, request ? *request : start(context));
    } catch (const Error& error) {
      plan.membership->fail(error);
    }
  }

  void idle(std::chrono::nanoseconds limit) noexcept override {
    if (request) request->wait(limit);
  }

  // The peers would wait for a collective that this rank skips.
  void fail(const InstructionError& error) noexcept final { plan.membership->abort(error.what()); }

 protected:
  [[nodiscard]] virtual lks_buffer place_of(const Binding& binding) { return binding.device; }
  [[nodiscard]] virtual Progress advance(const Context& /*context*/, Channel::Request& own) {
    return own.test();
  }

  const Plan plan;
  std::optional<Channel::Request> request;

 private:
  Channel::Request& start(const Context& context) {
    // Only a shard sum has several inputs, and only that allocates.
    lks_buffer only{};
    std::vector<lks_buffer> several(plan.inputs > 1 ? plan.inputs : 0);
    const std::span inputs(several.empty() ? &only : several.data(), plan.inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i] = place_of(context.bindings[i]);
    lks_collective collective = plan.collective;
    collective.inputs = inputs.data();
    if (plan.output >= 0) collective.output = place_of(context.bindings[plan.output]);
    return request.emplace(plan.membership->carrier(), collective);
  }
};

class Staged final : public Direct {
 public:
  explicit Staged(Plan given) : Direct(std::move(given)), loans_(plan.membership->host().owner()) {}
  Staged(const Staged&) = delete;
  Staged& operator=(const Staged&) = delete;
  ~Staged() override { request.reset(); }  // Before the loans end.

 private:
  lks_buffer place_of(const Binding& binding) override {
    return loans_.lend(binding.host, binding.size);
  }

  Loans loans_;
};

// Tells the ranks that take part what this one has called, and compares that with their calls.
class Comparison {
 public:
  Comparison(Channel& host, const lks_collective& collective, const Placement& place)
      : collective_(collective), rank_(place.rank), loans_(host.owner()) {
    const int kind = collective.kind;
    const bool is_message = kind == LKS_SEND || kind == LKS_RECEIVE || kind == LKS_SEND_RECEIVE;
    own_ = is_message ? Call::message(LKS_SEND, collective.type, collective.count)
                      : Call::of(collective);
    theirs_.resize(is_message ? 1 : place.world_size);

    const lks_buffer input = loans_.lend(&own_, sizeof(Call));
    lks_collective control{};
    control.struct_size = sizeof(control);
    control.kind = is_message ? kind : LKS_ALL_GATHER;
    control.type = LKS_U8;
    control.to = collective.to;
    control.from = collective.from;
    control.count = kind != LKS_RECEIVE ? sizeof(Call) : 0;
    control.receive_count = is_message && kind != LKS_SEND ? sizeof(Call) : 0;
    control.inputs = &input;
    control.output = loans_.lend(theirs_.data(), theirs_.size() * sizeof(Call));
    request_ = std::make_unique<Channel::Request>(host, control);
  }

  // Whether it has ended. Throws if the ranks disagree.
  [[nodiscard]] bool test() {
    if (!request_) return true;
    if (request_->test() != Progress::done) return false;
    request_.reset();
    if (collective_.kind == LKS_RECEIVE || collective_.kind == LKS_SEND_RECEIVE) {
      const auto side = [&](std::int16_t kind) {
        return Call::message(kind, collective_.type, collective_.receive_count);
      };
      if (theirs_[0] != side(LKS_SEND))
        disagree(collective_.from, theirs_[0], rank_, side(LKS_RECEIVE));
    }
    for (int rank = 1; rank < std::ssize(theirs_); ++rank) {
      if (theirs_[rank] != theirs_[0]) disagree(0, theirs_[0], rank, theirs_[rank]);
    }
    return true;
  }

 private:
  [[noreturn]] static void disagree(int rank, const Call& call, int other_rank, const Call& other) {
    throw Error(ErrorCode::invalid_argument,
                plugin::disagreement(rank, call, other_rank, other).what());
  }

  const lks_collective& collective_;
  const int rank_;
  Call own_{};
  std::vector<Call> theirs_;
  Loans loans_;
  std::unique_ptr<Channel::Request> request_;
};

// A library such as NCCL notices neither ranks that disagree, nor failed input, nor always a death.
// So a rank announces its call over the host once its input is known to be good, and the collective
// counts as done only when all have. The device's own work waits for none of this.
class Supervised final : public Direct {
 public:
  using Direct::Direct;

  void idle(std::chrono::nanoseconds limit) noexcept override {
    std::this_thread::sleep_for(limit);
  }

 private:
  // After the device has failed, how long the host may take to find a cause that names a rank.
  static constexpr std::chrono::seconds kInquest{1};
  static constexpr std::chrono::milliseconds kCheckInterval{100};

  Progress advance(const Context& context, Channel::Request& own) override {
    const Progress before = device_;
    if (device_ != Progress::done && !device_error_) test_device(own);

    Channel& host = plan.membership->host();
    if (context.is_settled && !comparison_) {
      comparison_ = std::make_unique<Comparison>(host, plan.collective,
                                                 plan.membership->runtime().settings().placement);
      check_at_ = Clock::now() + kCheckInterval;
    }
    const bool agreed = comparison_ && comparison_->test();
    if (agreed && device_ == Progress::done) return Progress::done;
    if (agreed && Clock::now() >= check_at_) {
      host.check();
      check_at_ = Clock::now() + kCheckInterval;
    }
    if (device_error_ && Clock::now() >= inquest_ends_) std::rethrow_exception(device_error_);
    if (device_ == Progress::done)
      return before < Progress::enqueued ? Progress::enqueued : Progress::waiting;
    return device_;
  }

  void test_device(Channel::Request& own) {
    try {
      device_ = own.test();
    } catch (const Error& error) {
      if (error.code() == ErrorCode::device_lost) throw;
      device_ = Progress::waiting;
      device_error_ = std::current_exception();
      inquest_ends_ = Clock::now() + kInquest;
    }
  }

  Progress device_ = Progress::waiting;
  std::exception_ptr device_error_;
  Clock::time_point inquest_ends_;
  Clock::time_point check_at_;
  std::unique_ptr<Comparison> comparison_;
};

}  // namespace

TaskMaker exchange_of(Plan& plan, Route route) {
  if (route == Route::direct) return TaskMaker::of<Direct>(plan);
  return route == Route::staged ? TaskMaker::of<Staged>(plan) : TaskMaker::of<Supervised>(plan);
}

}  // namespace lockstep::detail
