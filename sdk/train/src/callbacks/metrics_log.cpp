#include <fmt/format.h>

#include <fstream>

#include <lockstep/os/blocked_signals.hpp>
#include <lockstep/reporting.hpp>

#include "callbacks/dispatcher.hpp"

namespace lockstep {
namespace {

class MetricsLog final : public detail::PassiveCallback {
 public:
  MetricsLog(std::filesystem::path file, std::int64_t every_steps)
      : path_(std::move(file)), every_steps_(every_steps) {
    if (every_steps < 0)
      throw Error(ErrorCode::invalid_setting,
                  fmt::format("every_steps is {}, but must be at least 0", every_steps));
  }

  [[nodiscard]] std::string name() const override { return "metrics_log"; }

  [[nodiscard]] std::vector<Hook> hooks() override {
    const auto on_rank_zero = [](const Trainer& trainer, std::uint64_t) {
      return trainer.world().rank() == 0;
    };
    std::vector<Hook> all{
        {TrainEvent::train_begin, [this](Trainer&) { open(); }, on_rank_zero},
        {TrainEvent::train_epoch_end,
         [this](Trainer& trainer) {
           write(trainer, "epoch", {{"train_loss", trainer.state().metrics.at("train_loss")}});
         },
         on_rank_zero},
        {TrainEvent::evaluate_end,
         [this](Trainer& trainer) { write(trainer, "evaluation", trainer.state().metrics); },
         on_rank_zero}};
    if (every_steps_ == 0) return all;
    all.push_back({TrainEvent::train_batch_end,
                   [this](Trainer& trainer) {
                     write(trainer, "step",
                           {{"batch_loss", trainer.state().loss.item()},
                            {"rate", trainer.optimizers()[0]->rate()}});
                   },
                   [this](const Trainer& trainer, std::uint64_t) {
                     return trainer.world().rank() == 0 &&
                            trainer.state().steps % every_steps_ == 0;
                   }});
    return all;
  }

  [[nodiscard]] State save() const override { return {{"size", size_}, {"last_line", last_line_}}; }

  void load(const State* saved) override {
    if (saved == nullptr) return;
    size_ = saved->at("size").as<std::uintmax_t>();
    last_line_ = saved->at("last_line").as<std::string>();
  }

 private:
  // Whether the file is still the one that the checkpoint knew.
  [[nodiscard]] bool ends_as_saved() const {
    std::string text(last_line_.size(), '\0');
    std::ifstream file(path_);
    file.seekg(static_cast<std::streamoff>(size_ - text.size()))
        .read(text.data(), std::ssize(text));
    return file && text == last_line_;
  }

  void open() {
    const bool goes_on = !last_line_.empty() && ends_as_saved();
    if (goes_on) std::filesystem::resize_file(path_, size_);
    file_.open(path_, std::ios::app);
    put(goes_on ? "" : State{{"event", "start"}}.json() + "\n");
  }

  void write(const Trainer& trainer, const char* event, const Metrics& values) {
    put(State{{"event", event},
              {"epochs", trainer.state().epochs},
              {"steps", trainer.state().steps},
              {"metrics", values}}
            .json() +
        "\n");
  }

  void put(const std::string& line) {
    const os::BlockedSignals blocked;
    if (!(file_ << line << std::flush))
      throw Error(ErrorCode::bad_file, fmt::format("cannot write {}: {}", path_.string(),
                                                   std::generic_category().message(errno)));
    if (line.empty()) return;
    std::error_code unknown;  // As for a pipe.
    size_ = std::filesystem::file_size(path_, unknown);
    last_line_ = line;
  }

  const std::filesystem::path path_;
  const std::int64_t every_steps_;
  std::ofstream file_;
  std::uintmax_t size_ = 0;  // After the latest line.
  std::string last_line_;
};

}  // namespace

std::shared_ptr<Callback> metrics_log(std::filesystem::path file, std::int64_t every_steps) {
  return std::make_shared<MetricsLog>(std::move(file), every_steps);
}

}  // namespace lockstep
