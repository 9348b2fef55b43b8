#include <fmt/format.h>

#include <lockstep/reporting.hpp>

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

}  // namespace

Metrics Timer::seconds() const {
  Metrics all = totals_;
  for (const auto& [phase, start] : running_)
    all[phase] += std::chrono::duration<double>(Clock::now() - start).count();
  return all;
}

std::vector<Hook> Timer::hooks() {
  std::vector<Hook> all;
  const auto measure = [&](const std::string& phase, TrainEvent begin, TrainEvent end) {
    totals_.emplace(phase, 0);
    all.push_back({begin, [this, phase](Trainer&) { running_[phase] = Clock::now(); }});
    all.push_back({end, [this, phase](Trainer&) {
                     if (const auto start = running_.extract(phase))
                       totals_[phase] +=
                           std::chrono::duration<double>(Clock::now() - start.mapped()).count();
                   }});
  };
  measure("fetch_data", TrainEvent::fetch_data_begin, TrainEvent::fetch_data_end);
  measure("train_batch", TrainEvent::train_batch_begin, TrainEvent::train_batch_end);
  measure("evaluate", TrainEvent::evaluate_begin, TrainEvent::evaluate_end);
  measure("train", TrainEvent::train_begin, TrainEvent::train_end);
  all.push_back({TrainEvent::train_end, [this](Trainer& trainer) {
                   totals_ = seconds();  // An exception may have left a phase running.
                   running_.clear();
                   if (trainer.world().rank() != 0) return;
                   trainer.world().runtime().log(
                       LogLevel::info, fmt::format("training took {:.2f} s: {:.2f} s fetching, "
                                                   "{:.2f} s in batches, {:.2f} s evaluating",
                                                   totals_["train"], totals_["fetch_data"],
                                                   totals_["train_batch"], totals_["evaluate"]));
                 }});
  return all;
}

void Timer::load(const State* saved) {
  if (saved == nullptr) return;
  for (const auto& [phase, total] : saved->as<State::Map>()) totals_[phase] = total.as<double>();
}

}  // namespace lockstep
