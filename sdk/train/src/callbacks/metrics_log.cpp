#include <fmt/format.h>

#include <fstream>

#include <lockstep/detail/log_file.hpp>
#include <lockstep/detail/sharing.hpp>
#include <lockstep/detail/transaction.hpp>
#include <lockstep/reporting.hpp>

#include "callbacks/dispatcher.hpp"

namespace lockstep {
namespace {

class MetricsLog final : public detail::PassiveCallback {
 public:
  MetricsLog(std::filesystem::path file, std::int64_t every_steps)
      : path_(std::move(file)), every_steps_(every_steps), file_(path_, path_.string()) {
    if (every_steps < 0)
      throw Error(ErrorCode::invalid_setting,
                  fmt::format("every_steps is {}, but must be at least 0", every_steps));
  }

  [[nodiscard]] std::string name() const override { return "metrics_log"; }

  [[nodiscard]] std::vector<Hook> hooks() override {
    std::vector<Hook> all{
        {TrainEvent::train_begin, [this](Trainer& trainer) { open(trainer.world()); }, keeps_lines},
        {TrainEvent::train_epoch_end,
         [this](Trainer& trainer) {
           write(trainer, "epoch", {{"train_loss", trainer.state().metrics.at("train_loss")}});
         },
         keeps_lines},
        {TrainEvent::evaluate_end,
         [this](Trainer& trainer) { write(trainer, "evaluation", trainer.state().metrics); },
         keeps_lines}};
    if (every_steps_ == 0) return all;
    all.push_back({TrainEvent::train_batch_end,
                   [this](Trainer& trainer) {
                     write(trainer, "step",
                           {{"batch_loss", trainer.state().loss.item()},
                            {"rate", trainer.optimizers()[0]->rate()}});
                   },
                   [this](const Trainer& trainer, std::uint64_t call) {
                     return keeps_lines(trainer, call) && trainer.state().steps % every_steps_ == 0;
                   }});
    return all;
  }

  [[nodiscard]] State save() const override {
    return {{"size", file_.size}, {"last_line", last_line_}};
  }

  void load(const State* saved) override {
    if (saved == nullptr) return;
    file_.size = saved->at("size").as<std::uintmax_t>();
    last_line_ = saved->at("last_line").as<std::string>();
  }

 private:
  static bool keeps_lines(const Trainer& trainer, std::uint64_t /*call*/) {
    return trainer.world().rank() == 0 || detail::heals(trainer.world());
  }

  // Whether the file is still the one that the checkpoint knew.
  [[nodiscard]] bool ends_as_saved() const {
    std::string text(last_line_.size(), '\0');
    std::ifstream file(path_);
    file.seekg(static_cast<std::streamoff>(file_.size - text.size()))
        .read(text.data(), std::ssize(text));
    return file && text == last_line_;
  }

  void open(const Communicator& world) {
    bool goes_on = world.rank() == 0 && !last_line_.empty() && ends_as_saved();
    if (goes_on) std::filesystem::resize_file(path_, file_.size);
    if (detail::heals(world)) goes_on = detail::broadcast_state(world, goes_on).as<bool>();
    file_.open(world);
    if (!goes_on) put(world, State{{"event", "start"}}.json() + "\n");
  }

  void write(const Trainer& trainer, const char* event, const Metrics& values) {
    put(trainer.world(), State{{"event", event},
                               {"epochs", trainer.state().epochs},
                               {"steps", trainer.state().steps},
                               {"metrics", values}}
                                 .json() +
                             "\n");
  }

  void put(const Communicator& world, const std::string& line) {
    file_.append(world, line);
    last_line_ = line;
  }

  const std::filesystem::path path_;
  const std::int64_t every_steps_;
  detail::LogFile file_;
  std::string last_line_;
};

}  // namespace

std::shared_ptr<Callback> metrics_log(std::filesystem::path file, std::int64_t every_steps) {
  return std::make_shared<MetricsLog>(std::move(file), every_steps);
}

}  // namespace lockstep
