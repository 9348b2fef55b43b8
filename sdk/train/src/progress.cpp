#include "progress.hpp"

#include <fmt/core.h>
#include <nlohmann/json.hpp>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>

namespace lockstep::detail {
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

void add_evaluation(Json& object, const TrainState& state) {
  if (!state.evaluation) return;
  object["validation_loss"] = state.evaluation->loss;
  if (state.evaluation->accuracy) object["accuracy"] = *state.evaluation->accuracy;
  object["evaluated"] = state.evaluation->samples;
}

class Reporter {
 public:
  Reporter(ProgressStyle style, Seconds interval) : style_(style), interval_(interval) {}
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;
  ~Reporter() { erase_bar(); }

  void begin_epoch(const Trainer& /*trainer*/) { epoch_start_ = shown_ = Clock::now(); }

  // Reading the loss waits for the device, so it is done at intervals.
  void end_step(const Trainer& trainer) {
    const TrainState& state = trainer.state();
    const std::int64_t done = state.steps - state.epochs * state.steps_per_epoch;
    if (Clock::now() - shown_ < interval_ && (style_ != ProgressStyle::bar || done > 1)) return;
    const auto loss = state.loss.item();
    shown_ = Clock::now();
    const double rate = static_cast<double>(done) / Seconds(shown_ - epoch_start_).count();
    if (style_ == ProgressStyle::json) {
      return print_json(
          {{"event", "step"}, {"epoch", state.epochs + 1}, {"steps", state.steps}, {"loss", loss}});
    }
    const double all_steps =
        static_cast<double>(trainer.options().epochs) * static_cast<double>(state.steps_per_epoch);
    const std::string head =
        fmt::format("epoch {}/{}  ", state.epochs + 1, trainer.options().epochs);
    const std::string tail = fmt::format("{}/{}  loss {:.4f}  {:.0f} steps/s  {:.0f} s left", done,
                                         state.steps_per_epoch, loss, rate,
                                         (all_steps - static_cast<double>(state.steps)) / rate);
    if (style_ == ProgressStyle::log) return print(head + tail + "\n");
    constexpr std::int64_t kCells = 20;
    const std::string cells(done * kCells / state.steps_per_epoch, '=');
    const std::string bar = fmt::format("{}[{:<{}}] {}", head, cells, kCells, tail);
    print(fmt::format("\r{:.{}}\033[K", bar,
                      terminal_width() - 1));  // A wrapped line could not be redrawn.
    has_bar_ = true;
  }

  // After the epoch's evaluation, if it has one.
  void end_epoch(const Trainer& trainer) {
    const TrainState& state = trainer.state();
    if (style_ == ProgressStyle::json) {
      if (state.epochs == 0) return;
      Json object{{"event", "epoch"},
                  {"epoch", state.epochs},
                  {"steps", state.steps},
                  {"loss", state.epoch_loss},
                  {"seconds", state.epoch_seconds.back()}};
      add_evaluation(object, state);
      return print_json(object);
    }
    std::string line = fmt::format("epoch {}/{}", state.epochs, trainer.options().epochs);
    if (state.epochs > 0)
      line += fmt::format("  {:.2f} s  loss {:.4f}", state.epoch_seconds.back(), state.epoch_loss);
    if (state.evaluation) {
      line += fmt::format("  validation loss {:.4f}", state.evaluation->loss);
      if (state.evaluation->accuracy)
        line += fmt::format("  accuracy {:.4f}", *state.evaluation->accuracy);
    }
    erase_bar();
    print(line + "\n");
  }

  void end_training(const Trainer& trainer) {
    if (style_ != ProgressStyle::json) return;
    Json object{{"event", "end"}};
    add_evaluation(object, trainer.state());
    object["steps"] = trainer.state().steps;
    object["resumed_from_step"] = 0;
    object["epoch_seconds"] = trainer.state().epoch_seconds;
    object["backend"] = trainer.world().runtime().settings().backend;
    object["ranks"] = trainer.world().size();
    print_json(object);
  }

 private:
  void erase_bar() noexcept {
    if (!std::exchange(has_bar_, false)) return;
    std::fputs("\r\033[K", stdout);
    std::fflush(stdout);
  }

  const ProgressStyle style_;
  const Seconds interval_;
  Clock::time_point epoch_start_;
  Clock::time_point shown_;
  bool has_bar_ = false;
};

}  // namespace

void show_progress(Trainer& trainer) {
  const ProgressStyle style = resolved(trainer.options().progress);
  if (style == ProgressStyle::none) return;
  const bool every_step = trainer.world().runtime().settings().log_level == LogLevel::debug;
  const Seconds interval(style == ProgressStyle::bar ? 0.1 : 10);
  const auto reporter = std::make_shared<Reporter>(style, every_step ? Seconds(0) : interval);
  const auto on = [&](TrainEvent event, auto method) {
    trainer.on(event, "progress", std::bind_front(method, reporter));
  };
  on(TrainEvent::train_epoch_begin, &Reporter::begin_epoch);
  on(TrainEvent::train_batch_end, &Reporter::end_step);
  on(trainer.options().validation != nullptr ? TrainEvent::evaluate_end
                                             : TrainEvent::train_epoch_end,
     &Reporter::end_epoch);
  on(TrainEvent::train_end, &Reporter::end_training);
}

}  // namespace lockstep::detail
