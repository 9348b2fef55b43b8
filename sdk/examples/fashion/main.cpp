// The reference job: a 784-256-128-10 network on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017).
#include <algorithm>
#include <cstdio>
#include <exception>
#include <vector>

#include <lockstep/lockstep.hpp>

#include "flags.hpp"
#include "idx.hpp"

namespace {

using lockstep::Dropout;
using lockstep::Linear;
using lockstep::ReLU;

lockstep::TensorDataset load(const lockstep::Env& env, const fashion::Flags& flags,
                             const char* split, std::int64_t limit) {
  const fashion::Samples samples = fashion::read_samples(flags.data, split, limit);
  return {lockstep::tensor(env, samples.pixels, {std::ssize(samples.labels), fashion::kPixels}),
          lockstep::cast(lockstep::tensor(env, samples.labels), lockstep::Type::i64), 1.0 / 255};
}

lockstep::TrainOptions options_of(const fashion::Flags& flags, const lockstep::Dataset& test) {
  lockstep::TrainOptions options{
      .epochs = flags.epochs,
      .shards = flags.shards,
      .accumulate = flags.accumulate,
      .precision = flags.precision,
      .validation = {{.data = {test, {.batch_size = flags.batch}}}},
      .checkpoints = {.folder = flags.checkpoint_dir,
                      .every_steps = flags.checkpoint_every,
                      .every_epochs = flags.checkpoint_every > 0 ? 0 : 1},
      .progress = flags.progress};
  if (flags.warmup > 0) options.callbacks.push_back(lockstep::rate_schedule(flags.warmup));
  if (flags.clip > 0) options.callbacks.push_back(lockstep::clip_by_norm(flags.clip));
  if (flags.patience > 0)
    options.callbacks.push_back(lockstep::early_stopping({"loss"}, flags.patience));
  return options;
}

void train(const fashion::Flags& flags) {
  lockstep::Env env({.seed = flags.seed});
  const lockstep::Communicator world = lockstep::join(env);
  if (flags.output && world.rank() == 0) lockstep::check_can_save(*flags.output);
  const auto training = load(env, flags, "train", flags.train_limit);
  const auto test = load(env, flags, "t10k", flags.test_limit);

  lockstep::Classifier model(lockstep::Sequential(
      Linear(env, "fc1", fashion::kPixels, 256), ReLU(), Dropout(flags.dropout),  //
      Linear(env, "fc2", 256, 128), ReLU(), Dropout(flags.dropout),               //
      Linear(env, "fc3", 128, fashion::kClasses)));
  lockstep::Sgd optimizer({.lr = 0.05, .momentum = 0.9});
  lockstep::Trainer trainer(world, model, optimizer, {training, {.batch_size = flags.batch}},
                            options_of(flags, test));
  trainer.fit();

  if (flags.output) trainer.save_model(*flags.output);
  env.close();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    fashion::Flags flags;
    if (const auto status = fashion::parse_flags(argc, argv, flags)) return *status;
    train(flags);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "lockstep-fashion: %s\n", error.what());
    return lockstep::exit_status(error);
  }
}
