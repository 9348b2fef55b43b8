#include <cmath>
#include <limits>

#include <lockstep/monitoring.hpp>
#include <lockstep/trainer.hpp>

#include "checks.hpp"
#include "models/parameter_sets.hpp"
#include "models/passes.hpp"

namespace lockstep {
namespace {

// Follows one metric through the evaluations.
class Watcher : public Callback {
 public:
  Watcher(std::string name, Monitor monitor)
      : name_(std::move(name)), monitor_(std::move(monitor)) {
    detail::check_range(name_, "margin", monitor_.margin, 0, std::numeric_limits<double>::max());
  }

  [[nodiscard]] std::string name() const final { return name_; }

  [[nodiscard]] std::vector<Hook> hooks() override {
    const auto check = [](Trainer& trainer) {
      if (trainer.options().validation.empty())
        throw Error(ErrorCode::invalid_setting, "it needs a trainer with validation");
    };
    const auto look = [this](Trainer& trainer, const EventInfo& info) {
      const double score = monitor_.score(trainer.state().metrics);
      const bool is_better = best_ ? score > *best_ + monitor_.margin : !std::isnan(score);
      if (is_better) best_ = score;
      since_best = is_better ? 0 : since_best + 1;
      act(trainer, info);
    };
    return {{TrainEvent::after_trainer_initialized, check}, {TrainEvent::evaluate_end, look}};
  }

  [[nodiscard]] State save() const final {
    return {{"monitor", describe()},
            {"best", best_ ? State(*best_) : State()},
            {"since_best", since_best},
            {"kept", kept}};
  }

  // The best of another metric says nothing about this one.
  void load(const State* saved) final {
    if (saved == nullptr || saved->at("monitor").as<std::string>() != describe()) return;
    if (!saved->at("best").is_null()) best_ = saved->at("best").as<double>();
    since_best = saved->at("since_best").as<std::int64_t>();
    kept = saved->at("kept");
  }

 protected:
  virtual void act(Trainer& trainer, const EventInfo& info) = 0;

  [[nodiscard]] std::string describe() const {
    return fmt::format("{} {}", monitor_.better == Better::lower ? "lower" : "higher",
                       monitor_.metric);
  }

  std::int64_t since_best = 0;
  State kept;

 private:
  std::string name_;
  Monitor monitor_;
  std::optional<double> best_;
};

class EarlyStopping final : public Watcher {
 public:
  EarlyStopping(Monitor monitor, std::int64_t patience)
      : Watcher("early_stopping", std::move(monitor)), patience_(patience) {
    if (patience < 1)
      throw Error(ErrorCode::invalid_setting,
                  fmt::format("patience is {}, but must be at least 1", patience));
  }

 private:
  void act(Trainer& trainer, const EventInfo& /*info*/) override {
    if (since_best < patience_) return;
    trainer.stop();
    if (trainer.world().rank() == 0)
      trainer.world().runtime().log(
          LogLevel::info,
          fmt::format("stopping early: no {} in the last {} evaluations", describe(), since_best));
  }

  std::int64_t patience_;
};

class LoadBestModel final : public Watcher {
 public:
  explicit LoadBestModel(Monitor monitor) : Watcher("load_best_model", std::move(monitor)) {}

  [[nodiscard]] std::vector<Hook> hooks() override {
    std::vector<Hook> all = Watcher::hooks();
    all.push_back({TrainEvent::train_end, [this](Trainer& trainer) {
                     if (kept.is_null() || trainer.state().outcome != TrainOutcome::finished)
                       return;
                     trainer.model().load(kept.at("state").to(trainer.world().runtime()));
                     trainer.load_model(detail::tensors_in(kept.at("parameters")));
                   }});
    return all;
  }

 private:
  void act(Trainer& trainer, const EventInfo& /*info*/) override {
    if (since_best > 0) return;
    kept =
        State{{"parameters", trainer.model().parameters()}, {"state", trainer.model().save()}}.to(
            trainer.world().runtime());
  }
};

class OnBetterMetric final : public Watcher {
 public:
  OnBetterMetric(std::string name, Monitor monitor, TrainFunction function)
      : Watcher(std::move(name), std::move(monitor)), function_(std::move(function)) {
    if (!function_) detail::refuse("on_better_metric", "it has no function");
  }

 private:
  void act(Trainer& trainer, const EventInfo& info) override {
    if (since_best == 0) function_(trainer, info);
  }

  TrainFunction function_;
};

class ExtraEvaluation final : public Callback {
 public:
  ExtraEvaluation(Evaluator evaluator, std::optional<TrainEvent> event, TrainFilter filter)
      : evaluator_(std::move(evaluator)),
        sampler_(evaluator_.data.batch_sampler(evaluator_.mode)),
        event_(event),
        filter_(std::move(filter)) {
    if (evaluator_.name.empty())
      detail::refuse("extra_evaluation", "the evaluator needs a name, to keep its metrics apart");
  }

  [[nodiscard]] std::string name() const override { return "extra_evaluation " + evaluator_.name; }
  [[nodiscard]] State save() const override { return sampler_->save(); }
  void load(const State* saved) override {
    if (saved != nullptr) sampler_->load(*saved);
  }

  [[nodiscard]] std::vector<Hook> hooks() override {
    const auto check = [this](Trainer& trainer) {
      if (!trainer.options().checkpoints.folder.empty())
        detail::require_declared(*sampler_, "with checkpoints");
    };
    const auto run = [this](Trainer& trainer) { trainer.evaluate(evaluator_); };
    const auto run_if_alone = [run](Trainer& trainer) {
      if (trainer.options().validation.empty()) run(trainer);
    };
    std::vector<Hook> all{{TrainEvent::after_trainer_initialized, check},
                          {event_.value_or(TrainEvent::evaluate_begin), run, filter_}};
    if (!event_) all.push_back({TrainEvent::train_epoch_end, run_if_alone, filter_});
    return all;
  }

 private:
  Evaluator evaluator_;
  std::shared_ptr<BatchSampler> sampler_;
  std::optional<TrainEvent> event_;
  TrainFilter filter_;
};

}  // namespace

std::shared_ptr<Callback> early_stopping(Monitor monitor, std::int64_t patience) {
  return std::make_shared<EarlyStopping>(std::move(monitor), patience);
}

std::shared_ptr<Callback> load_best_model(Monitor monitor) {
  return std::make_shared<LoadBestModel>(std::move(monitor));
}

std::shared_ptr<Callback> on_better_metric(Monitor monitor, TrainFunction function,
                                           std::string name) {
  return std::make_shared<OnBetterMetric>(std::move(name), std::move(monitor), std::move(function));
}

std::shared_ptr<Callback> extra_evaluation(Evaluator evaluator, std::optional<TrainEvent> event,
                                           TrainFilter filter) {
  return std::make_shared<ExtraEvaluation>(std::move(evaluator), event, std::move(filter));
}

}  // namespace lockstep
