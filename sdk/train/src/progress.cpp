// Reports a trainer's progress on standard output.
#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>

#include <lockstep/reporting.hpp>

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Json = nlohmann::ordered_json;

void print(const std::string& text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

void print_json(const Json& object) {
  print(object.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
}

ProgressStyle resolved(ProgressStyle style) {
  if (style != ProgressStyle::automatic) return style;
  const char* terminal = std::getenv("TERM");
  const bool is_dumb = terminal != nullptr && std::string_view(terminal) == "dumb";
  return isatty(STDOUT_FILENO) != 0 && !is_dumb ? ProgressStyle::bar : ProgressStyle::log;
}

std::size_t terminal_width() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

// The metrics of evaluations, under the names that they are shown by.
Metrics shown_metrics(const TrainState& state) {
  Metrics shown = state.metrics;
  shown.erase("train_loss");
  if (const auto loss = shown.extract("loss")) shown["validation_loss"] = loss.mapped();
  return shown;
}

void add_metrics(Json& object, const TrainState& state) {
  for (const auto& [name, value] : shown_metrics(state)) object.emplace(name, value);
  if (state.evaluated > 0) object["evaluated"] = state.evaluated;
}

std::string metrics_text(const TrainState& state) {
  std::string text;
  for (const auto& [name, value] : shown_metrics(state))
    text += fmt::format("  {} {:.4f}", name == "validation_loss" ? "validation loss" : name, value);
  return text;
}

class Progress final : public Callback {
 public:
  explicit Progress(ProgressStyle style) : style_(resolved(style)) {}

  [[nodiscard]] std::string name() const override { return "progress"; }
  [[nodiscard]] bool shows_progress() const override { return true; }

  [[nodiscard]] std::vector<Hook> hooks() override {
    if (style_ == ProgressStyle::none) return {};
    const auto on = [this](TrainEvent event, void (Progress::*method)(const Trainer&)) {
      return Hook{event, [this, method](Trainer& trainer) {
                    if (trainer.world().rank() == 0) (this->*method)(trainer);
                  }};
    };
    return {on(TrainEvent::train_begin, &Progress::begin_training),
            on(TrainEvent::train_batch_end, &Progress::end_step),
            on(TrainEvent::train_epoch_end, &Progress::end_epoch),
            on(TrainEvent::evaluate_end, &Progress::end_evaluation),
            on(TrainEvent::train_end, &Progress::end_training)};
  }

 private:
  static bool evaluates_epochs(const Trainer& trainer) {
    return !trainer.options().validation.empty() && trainer.options().evaluate_every == 0;
  }

  void begin_training(const Trainer& trainer) {
    const bool every_step = trainer.world().runtime().settings().log_level == LogLevel::debug;
    interval_ = Seconds(every_step ? 0 : style_ == ProgressStyle::bar ? 0.1 : 10);
    start_ = shown_ = Clock::now();
  }

  // Reading the loss waits for the device, so it is done at intervals.
  void end_step(const Trainer& trainer) {
    const TrainState& state = trainer.state();
    if (Clock::now() - shown_ < interval_ && (style_ != ProgressStyle::bar || has_bar_)) return;
    const auto loss = state.loss.item();
    shown_ = Clock::now();
    if (style_ == ProgressStyle::json)
      return print_json(
          {{"event", "step"}, {"epoch", state.epochs + 1}, {"steps", state.steps}, {"loss", loss}});

    const double rate = static_cast<double>(state.steps - state.resumed_from_step) /
                        Seconds(shown_ - start_).count();
    const double left =
        static_cast<double>(std::max<std::int64_t>(0, trainer.planned_steps() - state.steps)) /
        rate;
    const std::string head =
        fmt::format("epoch {}/{}  ", state.epochs + 1, trainer.options().epochs);
    const std::string tail =
        fmt::format("{}/{}  loss {:.4f}  {:.0f} steps/s  {:.0f} s left", state.steps_in_epoch,
                    state.steps_per_epoch, loss, rate, left);
    if (style_ == ProgressStyle::log) return print(head + tail + "\n");
    constexpr std::int64_t kCells = 20;
    const std::string cells(state.steps_in_epoch * kCells / state.steps_per_epoch, '=');
    const std::string bar = fmt::format("{}[{:<{}}] {}", head, cells, kCells, tail);
    print(fmt::format("\r{:.{}}\033[K", bar,
                      terminal_width() - 1));  // A wrapped line could not be redrawn.
    has_bar_ = true;
  }

  void end_epoch(const Trainer& trainer) {
    erase_bar();
    if (!evaluates_epochs(trainer)) show_epoch(trainer);
  }

  void end_evaluation(const Trainer& trainer) {
    const TrainState& state = trainer.state();
    erase_bar();
    if (evaluates_epochs(trainer) && state.steps > 0) return show_epoch(trainer);
    if (style_ != ProgressStyle::json)
      return print(fmt::format("step {}{}\n", state.steps, metrics_text(state)));
    Json object{{"event", "evaluation"}, {"steps", state.steps}};
    add_metrics(object, state);
    print_json(object);
  }

  void show_epoch(const Trainer& trainer) const {
    const TrainState& state = trainer.state();
    const std::size_t number = state.epoch_seconds.size();
    const double loss = state.metrics.at("train_loss");
    if (style_ != ProgressStyle::json)
      return print(fmt::format("epoch {}/{}  {:.2f} s  loss {:.4f}{}\n", number,
                               trainer.options().epochs, state.epoch_seconds.back(), loss,
                               metrics_text(state)));
    Json object{{"event", "epoch"},
                {"epoch", number},
                {"steps", state.steps},
                {"loss", loss},
                {"seconds", state.epoch_seconds.back()}};
    add_metrics(object, state);
    print_json(object);
  }

  void end_training(const Trainer& trainer) {
    const TrainState& state = trainer.state();
    erase_bar();
    if (style_ != ProgressStyle::json || state.outcome != TrainOutcome::finished) return;
    Json object{{"event", "end"},
                {"steps", state.steps},
                {"resumed_from_step", state.resumed_from_step},
                {"epoch_seconds", state.epoch_seconds},
                {"backend", trainer.world().runtime().settings().backend},
                {"ranks", trainer.world().size()}};
    add_metrics(object, state);
    print_json(object);
  }

  void erase_bar() {
    if (std::exchange(has_bar_, false)) print("\r\033[K");
  }

  const ProgressStyle style_;
  Seconds interval_{};
  Clock::time_point start_;
  Clock::time_point shown_;
  bool has_bar_ = false;
};

}  // namespace

std::shared_ptr<Callback> progress(ProgressStyle style) {
  return std::make_shared<Progress>(style);
}

}  // namespace lockstep
