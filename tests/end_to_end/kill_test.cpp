// The reference job, killed again and again.
#include <zlib.h>

#include <csignal>
#include <random>
#include <set>
#include <thread>

#include "end_to_end/fashion.hpp"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

// An epoch has 7 batches, of which the last is short, so accumulating over 3 crosses its end.
constexpr int kSamples = 200;
constexpr int kStepsPerEpoch = 7;

class Kills : public testing::TestWithParam<unsigned> {
 protected:
  // The first samples of the test set, as files that are quick to read.
  void SetUp() override {
    for (const auto& [name, header, size] :
         {std::tuple("-images-idx3-ubyte", 16, 784), std::tuple("-labels-idx1-ubyte", 8, 1)}) {
      gzFile file = gzopen((std::string(kFashionData) + "/t10k" + name + ".gz").c_str(), "rb");
      std::string bytes(header + 2 * kSamples * size, '\0');
      gzread(file, bytes.data(), static_cast<unsigned>(bytes.size()));
      gzclose(file);
      bytes.replace(4, 4, {0, 0, 0, static_cast<char>(kSamples)});
      write_file(folder / (std::string("train") + name), bytes.substr(0, header + kSamples * size));
      write_file(folder / (std::string("t10k") + name),
                 bytes.erase(header, static_cast<std::size_t>(kSamples) * size));
    }
  }

  [[nodiscard]] Command flags() const {
    return {
        "--data",    folder.path(), "--epochs",     "99", "--batch",  "32",
        "--dropout", "0.2",         "--accumulate", "3",  "--warmup", "10",
        "--clip",    "0.9",         "--patience",   "1",  "--seed",   std::to_string(GetParam())};
  }

  [[nodiscard]] Command saving() const {
    Command all = flags();
    all.insert(all.end(),
               {"--checkpoint-dir", saved, "--checkpoint-every", GetParam() % 2 == 0 ? "1" : "3"});
    return all;
  }

  // The step of the newest checkpoint.
  [[nodiscard]] int saved_step() const {
    std::set<std::string> names;
    std::error_code missing;
    for (const fs::path& entry : fs::directory_iterator(saved, missing)) {
      if (entry.filename().string().find("-step-") != std::string::npos)
        names.insert(entry.filename());
    }
    return names.empty() ? 0 : std::stoi(names.rbegin()->substr(12));
  }

  const TemporaryFolder folder;
  const fs::path saved = folder / "saved";
};

INSTANTIATE_TEST_SUITE_P(Seed, Kills, testing::Range(0U, 4U), testing::PrintToStringParamName());

TEST_P(Kills, AtAnyMomentOnAnyRanksChangeNoByte) {
  Command plain = flags();
  plain.insert(plain.end(), {"--progress", "json"});
  const int steps = last_line(run(fashion(1, plain))).at("steps");
  ASSERT_LT(steps, 99 * kStepsPerEpoch);  // It stops early.
  const std::string expected = trained(1, flags());

  std::mt19937 random(GetParam());
  const auto ranks = [&] { return static_cast<int>(1 + random() % 4); };
  int kills = 0;
  int within_saves = 0;
  int at_epoch_ends = 0;
  for (int round = 0; kills < 30 || within_saves < 3 || at_epoch_ends < 1; ++round) {
    ASSERT_LT(round, 50);
    fs::remove_all(saved);
    for (int target = 0; target < steps;
         target = std::max(target, saved_step()) + static_cast<int>(1 + random() % (steps / 4))) {
      Process job(fashion(ranks(), saving()));
      const bool aims_at_save = random() % 3 == 0;
      ASSERT_TRUE(eventually([&] {
        return saved_step() >= target &&
               (!aims_at_save || fs::exists(saved / ".draft") || saved_step() == steps);
      }));
      std::this_thread::sleep_for(std::chrono::microseconds(random() % (aims_at_save  ? 500
                                                                        : target == 0 ? 60'000
                                                                                      : 6000)));
      kill(job.id(), SIGKILL);  // Linux then kills each rank, with the same signal.
      const Outcome outcome = job.wait();
      EXPECT_EQ(outcome.err.find("damaged"), std::string::npos) << outcome;
      if (outcome.status == 0) break;
      ASSERT_EQ(outcome.status, 128 + SIGKILL) << outcome;
      ++kills;
      within_saves += fs::exists(saved / ".draft") ? 1 : 0;
      at_epoch_ends += saved_step() > 0 && saved_step() % kStepsPerEpoch == 0 ? 1 : 0;
    }
    ASSERT_TRUE(trained(ranks(), saving()) == expected) << "round " << round;
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(saved), {}), 3);  // The last two, and the lock.

  Command again = saving();
  again.insert(again.end(), {"--progress", "json"});
  const auto last = last_line(run(fashion(2, again)));
  EXPECT_EQ(last.at("resumed_from_step"), steps);
  EXPECT_EQ(last.at("epoch_seconds").size(), steps / kStepsPerEpoch);
}

}  // namespace
}  // namespace lockstep::test
