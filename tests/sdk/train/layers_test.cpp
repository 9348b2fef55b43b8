#include "support/values.hpp"

namespace lockstep::test {
namespace {

class Layers : public WithEnv {
 protected:
  // Compares each gradient of the summed loss with a central difference.
  void check_gradients(const Model& model) const {
    const auto forward = [&] {
      Pass pass{Mode::train, RandomStream(1, "test")};
      return model.forward(batch, pass);
    };
    Gradients gradients(model.parameters());
    model.backward(forward(), 1, gradients);
    for (const auto& entry : model.parameters()) {
      const Tensor flat = entry.second.reshape({entry.second.elements()});
      const Doubles values = values_in(flat);
      const auto loss_with = [&](std::int64_t i, double value) {
        fill(flat[i], value);
        const Tensor loss = sum(cast(forward().losses, Type::f64));
        fill(flat[i], values[i]);
        return loss.item<double>();
      };
      const auto slope = [&](std::int64_t i) {
        constexpr double kStep = 0x1p-10;
        return (loss_with(i, values[i] + kStep) - loss_with(i, values[i] - kStep)) / (2 * kStep);
      };
      const Tensor& gradient = gradients.of(entry.first);
      EXPECT_TRUE(is_near(gradient, slope, [](auto) { return 1e-3; })) << entry.first;
      EXPECT_GT(max(multiply(gradient, gradient)).item(), 1e-3) << entry.first;
    }
  }

  const Batch batch{tensor_of(env, noise(20, 1, 3), {5, 4}), tensor(env, Indices{0, 2, 1, 1, 0})};
};

TEST_F(Layers, GradientsMatchFiniteDifferences) {
  check_gradients(
      Classifier(Sequential(Dropout(0.2), Linear(env, "a", 4, 6), ReLU(), Dropout(0.3),
                            Sequential(Linear(env, "b", 6, 5), ReLU()), Linear(env, "c", 5, 3))));
}

TEST_F(Layers, ALayerThatIsUsedTwiceGetsBothGradients) {
  const Linear shared(env, "shared", 4, 4);
  check_gradients(Classifier(Sequential(shared, ReLU(), shared)));
}

TEST_F(Layers, InitialWeightsFollowFromTheSeedAndTheNameAlone) {
  const auto weights = [](const Runtime& runtime, const std::string& name) {
    return values_in(Linear(runtime, name, 16, 20).parameters().at(name + ".weight"));
  };
  const Doubles first = weights(env, "a");
  EXPECT_NE(weights(env, "b"), first);
  EXPECT_EQ(weights(env, "a"), first);
  EXPECT_NE(weights(Env({.seed = 1}), "a"), first);
  EXPECT_NEAR(std::ranges::max(first), 0.24, 0.01);
  EXPECT_NEAR(std::ranges::min(first), -0.24, 0.01);
}

TEST_F(Layers, DropoutActsOnlyInTraining) {
  std::any saved;
  Pass pass{Mode::validate, RandomStream(1, "test")};
  EXPECT_EQ(values_in(Dropout(0.9).forward(batch.inputs, pass, saved)), values_in(batch.inputs));
}

TEST_F(Layers, ThatCannotWorkAreRefused) {
  EXPECT_ERROR(Linear(env, "a", 0, 3), invalid_argument, "\"a\" has 0 inputs");
  EXPECT_ERROR(Dropout(1.5), invalid_argument, "1.5");
  EXPECT_ERROR(Sequential(Linear(env, "a", 2, 2), Linear(env, "a", 2, 2)), invalid_argument,
               "two parameters are named \"a.");
  Pass pass{Mode::train, RandomStream(1, "test")};
  EXPECT_ERROR(Classifier(Sequential(Linear(env, "a", 7, 3))).forward(batch, pass),
               invalid_argument, "[5, 4]", "[3, 7]");
}

}  // namespace
}  // namespace lockstep::test
