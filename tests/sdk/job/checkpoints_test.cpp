#include <nlohmann/json.hpp>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "support/ranks.hpp"
#include "support/surroundings.hpp"
#include "support/values.hpp"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class Checkpoints : public testing::Test {
 protected:
  // The same in each process of a test.
  [[nodiscard]] fs::path path() const {
    const char* given = std::getenv("FOLDER");
    return given != nullptr ? fs::path(given) : folder.path() / "a b/c";
  }

  [[nodiscard]] std::vector<std::string> names() const {
    std::vector<std::string> all;
    for (const fs::path& entry : fs::directory_iterator(path())) all.push_back(entry.filename());
    std::ranges::sort(all);
    return all;
  }

  static std::int64_t latest_step(CheckpointStore& store) {
    return store.load_latest().value_or(Checkpoint{{"", -1}}).step;
  }

  void save_steps(const Env& env, int count) const {
    CheckpointStore store(join(env), path());
    for (int step = 1; step <= count; ++step) store.save(step, {{"x", ones(env, {100})}});
  }

  const TemporaryFolder folder;
};

using Names = std::vector<std::string>;

TEST_F(Checkpoints, GiveEveryRankWhatRankZeroSaved) {
  const auto rank = [&] {
    Env env;
    CheckpointStore store(join(env), path());
    EXPECT_FALSE(store.load_latest());
    const State plain{
        {"$tensor", "text \"é\"\n"}, {"most", ~std::uint64_t{0}}, {"real", 0.1}, {"whole", 5.0},
        {"none", State()},           {"empty", State::Map()}};
    store.save(7,
               {{"plain", plain},
                {"odd", State::List{NAN, -INFINITY}},
                {"a/b", tensor(env, Indices{own_rank()})},
                {"a", {{"b", ones(env, {2, 0})}}},
                {"__metadata__", ones(env, {}, Type::f16)}},
               0.5);
    const Checkpoint loaded = store.load_latest().value_or(Checkpoint());
    EXPECT_EQ(loaded.step, 7);
    EXPECT_EQ(loaded.score, 0.5);
    EXPECT_EQ(loaded.state.at("plain").json(), plain.json());
    EXPECT_TRUE(std::isnan(loaded.state.at("odd").as<State::List>()[0].as<double>()));
    EXPECT_EQ(loaded.state.at("odd").as<State::List>()[1].as<double>(), -INFINITY);
    EXPECT_EQ(values_in(loaded.state.at("a/b").as<Tensor>()), Doubles{0});
    EXPECT_EQ(describe(loaded.state.at("a").at("b").as<Tensor>()), "f32[2, 0]");
    EXPECT_EQ(values_in(loaded.state.at("__metadata__").as<Tensor>()), Doubles{1});
    env.close();
  };
  EXPECT_STATUS(on_ranks(3, rank, {{"FOLDER", path()}}), 0);
  EXPECT_EQ(nlohmann::json::parse(read_file(path() / "000001-step-7/state.json")).at("format"), 1);
}

TEST_F(Checkpoints, KeepTheLastAndTheBestAcrossJobsAndTouchNothingElse) {
  const Env env;
  write_file(path() / "notes", "mine");
  write_file(path() / ".draft/left", "by a crash");
  for (std::int64_t step = 0; const double score : {3.0, 9.0, 1.0, 5.0, 5.0, std::nan(""), 2.0})
    CheckpointStore(join(env), path(), {.last = 1, .best = 2}).save(++step * 10, {}, score);
  EXPECT_EQ(names(),
            (Names{"000002-step-20", "000004-step-40", "000007-step-70", "lock", "notes"}));
  EXPECT_EQ(list_checkpoints(path()).at(0).score, 9);
}

TEST_F(Checkpoints, ThatAreDamagedAreReportedPassedOverAndKept) {
  const auto program = [&] {
    const Env env;
    for (const char* file : {"state.json", "tensors.safetensors"}) {
      for (const int damage : {0, 1, 2}) {
        fs::remove_all(path());
        save_steps(env, 3);
        const fs::path victim = path() / "000003-step-3" / file;
        std::string bytes = read_file(victim);
        bytes[bytes.size() - 7] ^= 1;
        write_file(victim, damage == 0 ? bytes : bytes.substr(0, 40));
        if (damage == 2) fs::remove(victim);
        CheckpointStore store(join(env), path());
        EXPECT_EQ(latest_step(store), 2);
        store.save(3, {});
        EXPECT_EQ(names(),
                  (Names{"000002-step-2", "000003-step-3.damaged", "000004-step-3", "lock"}));
      }
    }
  };
  const Outcome outcome = in_new_process(program, {{"FOLDER", path()}});
  EXPECT_STATUS(outcome, 0);
  EXPECT_TRUE(has_all(outcome.err, {"warning: using", "000003-step-3/state.json: its checksum",
                                    "tensors.safetensors: its checksum"}));
}

TEST_F(Checkpoints, OfWhichNoneIsUsableStopEveryRank) {
  const auto rank = [&] {
    Env env;
    save_steps(env, 2);
    for (const char* name : {"000001-step-1", "000002-step-2"}) {
      if (own_rank() == 0) write_file(path() / name / "state.json", "");
    }
    EXPECT_ERROR(CheckpointStore(join(env), path()).load_latest(), bad_file, "no checkpoint in",
                 "step-1", "step-2");
    env.close();
  };
  EXPECT_STATUS(on_ranks(2, rank, {{"FOLDER", path()}}), 0);
  EXPECT_EQ(names(), (Names{"000001-step-1", "000002-step-2", "lock"}));
}

TEST_F(Checkpoints, OfALaterFormatAreNotTakenForDamaged) {
  const Env env;
  save_steps(env, 2);
  write_file(path() / "000002-step-2/state.json", "{\"crc32\": \"e085ad80\",\n\"format\": 2}");
  EXPECT_ERROR(CheckpointStore(join(env), path()).load_latest(), unsupported, "format 2");
}

TEST_F(Checkpoints, ThatCannotBeWrittenLeaveTheEarlierOnes) {
  const auto program = [&] {
    const Env env;
    save_steps(env, 2);
    EXPECT_ERROR(CheckpointStore(join(env), path() / "lock/below"), bad_file, "lock/below");
    CheckpointStore store(join(env), path(), {.last = 1});
    const Tensor large = zeros(env, {100'000});
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{50'000, 50'000};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    EXPECT_ERROR(store.save(3, large), bad_file, "too large");
    EXPECT_ERROR(store.save(3, {{"name", "\xFF"}}), invalid_argument, "\"name\" is not UTF-8");
    EXPECT_EQ(names(), (Names{"000001-step-1", "000002-step-2", "lock"}));
    EXPECT_EQ(latest_step(store), 2);
  };
  EXPECT_STATUS(in_new_process(program, {{"FOLDER", path()}}), 0);
}

TEST_F(Checkpoints, HaveOneHolderWhoseLockEndsWithItAndNotWithItsChild) {
  const Env env;
  std::array<int, 2> ready{};
  std::array<int, 2> alive{};
  ASSERT_EQ(pipe(ready.data()) | pipe(alive.data()), 0);
  const Communicator world = join(env);
  const pid_t holder = fork();
  char byte = 0;
  if (holder == 0) {
    const CheckpointStore store(world, path());
    close(alive[1]);
    if (fork() == 0) std::ignore = write(ready[1], &byte, 1);
    _exit(static_cast<int>(read(alive[0], &byte, 1)));
  }
  ASSERT_EQ(read(ready[0], &byte, 1), 1);
  EXPECT_ERROR(CheckpointStore(world, path()), bad_file, "another job", std::to_string(holder));
  kill(holder, SIGKILL);
  waitpid(holder, nullptr, 0);
  const CheckpointStore store(world, path());
  fs::copy(path(), folder / "backup");
  EXPECT_ERROR(CheckpointStore(world, path() / "../c"), bad_file, "another job");
  close(alive[1]);
}

TEST_F(Checkpoints, NeedLittleMemoryToSave) {
  const auto program = [&] {
    const auto peak_kib = [] {
      rusage usage{};
      getrusage(RUSAGE_SELF, &usage);
      return usage.ru_maxrss;
    };
    for (const char* backend : {"cpu", "deferred"}) {
      const Env env({.backend = backend, .plugin_path = BUILD_FOLDER "/tests/plugins"});
      const Tensor x = empty(env, {128 << 20}, Type::u8);
      for (std::int64_t at = 0; at < x.elements(); at += 1 << 20) {
        env.write(x.slice(at, at + (1 << 20)).buffer(),
                  std::vector<std::byte>(1 << 20, std::byte{1}));
        x.wait();
      }
      const auto before = peak_kib();
      CheckpointStore(join(env), path()).save(0, x);
      EXPECT_LT(peak_kib() - before, 32 << 10) << backend;
    }
  };
  EXPECT_STATUS(in_new_process(program, {{"FOLDER", path()}}), 0);
}

}  // namespace
}  // namespace lockstep::test
