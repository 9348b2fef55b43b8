#include <random>

#include "support/values.hpp"

namespace lockstep::test {
namespace {

// The trainer does not know this model, and so takes it through one shard after another.
class Opaque final : public Model {
 public:
  explicit Opaque(const Model& model) : model_(model) {}

  [[nodiscard]] Parameters parameters() const override { return model_.parameters(); }
  [[nodiscard]] Outputs forward(const Batch& batch, Pass& pass) const override {
    return model_.forward(batch, pass);
  }
  void backward(const Outputs& outputs, double factor, Gradients& gradients) const override {
    model_.backward(outputs, factor, gradients);
  }

 private:
  const Model& model_;
};

struct Draw {
  std::int64_t batch;
  int shards;
  int network;
  bool replaces_inputs;
};

Sequential network_of(const Runtime& env, int kind) {
  const Linear first(env, "a", 5, 9);
  const Linear middle(env, "b", 9, 9);
  const Linear last(env, "c", 9, 3);
  if (kind == 0) return Sequential(first, ReLU(), Dropout(0.3), middle, Dropout(0.2), ReLU(), last);
  if (kind == 1)
    return Sequential(ReLU(), Dropout(0.1), Sequential(first, ReLU(), ReLU()), Dropout(0), last,
                      ReLU());
  return Sequential(first, middle, ReLU(), middle, last);
}

std::vector<float> trained_with(const Env& env, const Draw& draw, bool is_opaque) {
  RandomStream random(1, "data");
  const Tensor inputs = empty(env, {101, 5});
  const Tensor labels = empty(env, {101});
  fill_normal(inputs, random);
  fill_uniform(labels, random, 0, 3);
  const TensorDataset data(inputs, cast(labels, Type::i64));
  Classifier classifier(network_of(env, draw.network));
  Opaque opaque(classifier);
  Parameters some = classifier.parameters();
  some.erase("c.bias");
  AdamW optimizer({.lr = 0.01}, some);
  Trainer trainer(join(env), is_opaque ? static_cast<Model&>(opaque) : classifier, optimizer,
                  {data, {.batch_size = draw.batch}},
                  {.max_steps = 5,
                   .shards = draw.shards,
                   .accumulate = 1 + draw.shards % 2,
                   .progress = ProgressStyle::none});
  if (draw.replaces_inputs) {
    trainer.on(TrainEvent::train_batch_begin, "replace", [](Trainer&, const EventInfo& info) {
      Tensor& first = info.batch().shards.front().batch.inputs;
      first = scale(first, 2);
    });
  }
  std::vector<float> all = trainer.fit().loss.to_vector();
  for (const auto& [name, parameter] : classifier.parameters())
    std::ranges::copy(parameter.to_vector(), std::back_inserter(all));
  return all;
}

TEST(ShardsTakenAtOnce, GiveTheBitsOfOneAfterAnother) {
  std::mt19937 random(2);  // NOLINT(*-msc*-cpp,bugprone-random-generator-seed): it must repeat.
  const Env env;
  for (int round = 0; round < 12; ++round) {
    const Draw draw{1 + static_cast<std::int64_t>(random() % 60),
                    1 + static_cast<int>(random() % 11), round % 3, round % 4 == 0};
    EXPECT_EQ(trained_with(env, draw, false), trained_with(env, draw, true))
        << draw.batch << " samples in " << draw.shards << " shards";
  }
}

}  // namespace
}  // namespace lockstep::test
