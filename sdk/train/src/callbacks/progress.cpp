// The callback that shows a trainer's progress.
#include <memory>

#include <lockstep/detail/progress_display.hpp>
#include <lockstep/reporting.hpp>

#include "callbacks/dispatcher.hpp"

namespace lockstep {
namespace {

class Progress final : public detail::PassiveCallback {
 public:
  explicit Progress(ProgressStyle style) : style_(style) {}

  [[nodiscard]] std::string name() const override { return "progress"; }
  [[nodiscard]] bool shows_progress() const override { return true; }

  [[nodiscard]] std::vector<Hook> hooks() override {
    if (style_ == ProgressStyle::none) return {};
    const auto begin = [this](Trainer& trainer) {
      display_ = std::make_unique<detail::ProgressDisplay>(style_, trainer.world(),
                                                           trainer.options().epochs);
    };
    const auto on = [this](TrainEvent event, void (Progress::*method)(const Trainer&) const) {
      return Hook{event, [this, method](Trainer& trainer) {
                    if (display_) (this->*method)(trainer);
                  }};
    };
    return {{TrainEvent::train_begin, begin},
            on(TrainEvent::train_batch_end, &Progress::end_step),
            on(TrainEvent::train_epoch_end, &Progress::end_epoch),
            on(TrainEvent::evaluate_end, &Progress::end_evaluation),
            on(TrainEvent::train_end, &Progress::end_training)};
  }

 private:
  static bool evaluates_epochs(const Trainer& trainer) {
    return !trainer.options().validation.empty() && trainer.options().evaluate_every == 0;
  }

  void end_step(const Trainer& trainer) const {
    if (display_->is_step_due())
      display_->show_step(trainer.state(), trainer.state().loss.item(), trainer.planned_steps());
  }

  void end_epoch(const Trainer& trainer) const {
    evaluates_epochs(trainer) ? display_->erase_bar() : display_->show_epoch(trainer.state());
  }

  void end_evaluation(const Trainer& trainer) const {
    const TrainState& state = trainer.state();
    if (evaluates_epochs(trainer) && state.steps > 0) return display_->show_epoch(state);
    display_->show_evaluation(state);
  }

  void end_training(const Trainer& trainer) const {
    if (trainer.state().outcome != TrainOutcome::finished) return display_->erase_bar();
    display_->show_end(trainer.state());
  }

  const ProgressStyle style_;
  std::unique_ptr<detail::ProgressDisplay> display_;  // From train_begin on.
};

}  // namespace

std::shared_ptr<Callback> progress(ProgressStyle style) {
  return std::make_shared<Progress>(style);
}

}  // namespace lockstep
