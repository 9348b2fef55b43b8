#include "flags.hpp"

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include <charconv>
#include <map>
#include <string>

namespace fashion {
namespace {

using lockstep::ProgressStyle;

// CLI11's own conversion reads "010" as 8, and wraps "-1" round to a huge seed.
template <class Target, class Number>
CLI::Option* add_number(CLI::App& app, const std::string& name, Target& target, Number lowest,
                        Number highest, const std::string& help) {
  const auto read = [=, &target](const std::string& text) {
    Number number{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    const bool in_range = number >= lowest && number <= highest;
    if (error != std::errc{} || end != text.data() + text.size() || !in_range) {
      throw CLI::ValidationError(
          fmt::format("{} is \"{}\", but must be a {} from {} to {}", name, text,
                      std::is_integral_v<Number> ? "whole number" : "number", lowest, highest));
    }
    target = number;
  };
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): it loses track of a std::function.
  return app.add_option_function<std::string>(name, read, help)->type_name("N");
}

}  // namespace

std::optional<int> parse_flags(int argc, char** argv, Flags& flags) {
  constexpr int kMost = 1'000'000'000;
  constexpr int kMostShards = 4096;
  CLI::App app("Trains a small network on Fashion-MNIST, to the same bits on any number of ranks.",
               "lockstep-fashion");
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.add_option_function<std::string>(
         "--data", [&](const std::string& text) { flags.data = text; },
         "Folder of the four IDX files, gzipped or not (" + flags.data.string() + ")")
      ->type_name("DIR");
  add_number(app, "--epochs", flags.epochs, 0, kMost, "Passes over the training data (5)");
  add_number(app, "--batch-size", flags.batch, 1, kMost, "Samples in a step, over all ranks (128)");
  add_number(app, "--batch", flags.batch, 1, kMost, "The same, by another name");
  add_number(app, "--shards", flags.shards, 1, kMostShards,
             "Parts of a batch: the most ranks that can share it (4)");
  add_number(app, "--seed", flags.seed, std::uint64_t{0}, ~std::uint64_t{0},
             "Seed (LOCKSTEP_SEED, or 0)");
  add_number(app, "--dropout", flags.dropout, 0.0, 1.0, "Dropout after each hidden layer (0)")
      ->type_name("P");
  const std::map<std::string, lockstep::Type> types{
      {"f32", lockstep::Type::f32}, {"f16", lockstep::Type::f16}, {"bf16", lockstep::Type::bf16}};
  app.add_option_function<std::string>(
         "--precision", [&](const std::string& text) { flags.precision = types.at(text); },
         "Of the matrix products' inputs (f32)")
      ->check(CLI::IsMember(types))
      ->type_name("TYPE");
  add_number(app, "--accumulate", flags.accumulate, 1, kMost,
             "Steps for each update of the weights (1)");
  add_number(app, "--warmup", flags.warmup, 0, kMost, "Raise the rate evenly over this many steps")
      ->type_name("STEPS");
  add_number(app, "--clip", flags.clip, 0.0, 1e30, "Limit the gradients' norm")->type_name("NORM");
  add_number(app, "--patience", flags.patience, 0, kMost,
             "Stop after this many epochs with no lower test loss")
      ->type_name("EPOCHS");
  CLI::Option* folder = app.add_option_function<std::string>(
                               "--checkpoint-dir",
                               [&](const std::string& text) {
                                 if (text.empty())
                                   throw CLI::ValidationError("--checkpoint-dir is empty");
                                 flags.checkpoint_dir = text;
                               },
                               "Save here, and resume from here")
                            ->type_name("DIR");
  add_number(app, "--checkpoint-every", flags.checkpoint_every, 1, kMost,
             "Save this often, and not after each epoch")
      ->type_name("STEPS")
      ->needs(folder);
  add_number(app, "--train-limit", flags.train_limit, 1, kMost,
             "Use only the first N training samples");
  add_number(app, "--test-limit", flags.test_limit, 1, kMost, "Use only the first N test samples");
  app.add_option_function<std::string>(
         "--output", [&](const std::string& text) { flags.output = text; },
         "Write the weights here, as safetensors")
      ->type_name("FILE");
  const std::map<std::string, ProgressStyle> styles{{"auto", ProgressStyle::automatic},
                                                    {"bar", ProgressStyle::bar},
                                                    {"log", ProgressStyle::log},
                                                    {"json", ProgressStyle::json},
                                                    {"none", ProgressStyle::none}};
  app.add_option_function<std::string>(
         "--progress", [&](const std::string& text) { flags.progress = styles.at(text); },
         "What to print (auto)")
      ->check(CLI::IsMember(styles))
      ->type_name("STYLE");
  try {
    app.parse(argc, argv);
    return std::nullopt;
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    fmt::print(stderr, "lockstep-fashion: {}\n", error.what());
    return 2;
  }
}

}  // namespace fashion
