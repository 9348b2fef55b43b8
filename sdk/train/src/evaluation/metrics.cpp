#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/metrics.hpp>

#include "checks.hpp"
#include "evaluation/means.hpp"

namespace lockstep {
namespace {

// Its tally is f64[2]: a sum and a count.
class Mean : public Metric {
 public:
  explicit Mean(std::string name) : name_(std::move(name)) {}

  [[nodiscard]] State reset(const Runtime& runtime) const final {
    return zeros(runtime, {2}, Type::f64);
  }
  void merge(State& tally, const State& later) const final {
    tally = add(tally.as<Tensor>(), later.as<Tensor>());
  }

  [[nodiscard]] Metrics compute(const State& tally) const final {
    const auto values = tally.as<Tensor>().to_vector<double>();
    return values[1] > 0 ? Metrics{{name_, values[0] / values[1]}} : Metrics();
  }

 private:
  std::string name_;
};

class Loss final : public Mean {
 public:
  Loss() : Mean("loss") {}

  void update(State& tally, const Shard& shard, const Outputs& outputs) const override {
    if (!outputs.losses || outputs.weight == 0.0) return;
    const auto count = static_cast<double>(outputs.losses.elements());
    const double weight = outputs.weight.value_or(count);
    shard.samples.runtime().submit("add up losses", updates<double>(tally.as<Tensor>()),
                                   reads(outputs.losses), [weight, count](auto sums, auto losses) {
                                     for (const float loss : losses)
                                       sums[0] += loss * (weight / count);
                                     sums[1] += weight;
                                   });
  }
};

constexpr std::int64_t kIgnoredLabel = -100;  // PyTorch's default ignore_index.

class Accuracy final : public Mean {
 public:
  explicit Accuracy(bool is_required) : Mean("accuracy"), is_required_(is_required) {}

  void update(State& tally, const Shard& shard, const Outputs& outputs) const override {
    const Tensor& targets = shard.batch.targets;
    if (targets.type() != Type::i64 || outputs.predictions.type() != Type::i64 ||
        targets.shape() != outputs.predictions.shape()) {
      if (!is_required_) return;
      detail::refuse("accuracy", "the predictions {} and the targets {} must be i64, of one shape",
                     describe(outputs.predictions), describe(targets));
    }
    shard.samples.runtime().submit("count correct predictions", updates<double>(tally.as<Tensor>()),
                                   reads<std::int64_t>(outputs.predictions),
                                   reads<std::int64_t>(targets),
                                   [](auto sums, auto predicted, auto wanted) {
                                     for (std::size_t i = 0; i < predicted.size(); ++i) {
                                       if (wanted[i] == kIgnoredLabel) continue;
                                       sums[0] += predicted[i] == wanted[i] ? 1 : 0;
                                       sums[1] += 1;
                                     }
                                   });
  }

 private:
  bool is_required_;
};

}  // namespace

std::shared_ptr<const Metric> detail::loss_metric() { return std::make_shared<Loss>(); }
std::shared_ptr<const Metric> detail::accuracy_if_any() {
  return std::make_shared<Accuracy>(false);
}
std::shared_ptr<const Metric> accuracy_metric() { return std::make_shared<Accuracy>(true); }

double Monitor::score(const Metrics& metrics) const {
  if (const auto found = metrics.find(metric); found != metrics.end())
    return better == Better::higher ? found->second : -found->second;
  std::string names;
  for (const auto& [name, value] : metrics) names.append(names.empty() ? "" : ", ").append(name);
  throw Error(ErrorCode::invalid_setting,
              fmt::format("there is no metric \"{}\" to monitor. There are: {}", metric,
                          names.empty() ? "none" : names));
}

}  // namespace lockstep
