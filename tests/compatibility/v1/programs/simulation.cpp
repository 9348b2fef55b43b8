// Frozen at version 1: never edit this file to follow a change.
//
// A job of 2 ranks with no trainer. Its argument is an empty folder.
#include <algorithm>
#include <cmath>
#include <filesystem>
#include <vector>

#include <lockstep/access.hpp>
#include <lockstep/arithmetic.hpp>
#include <lockstep/buffer.hpp>
#include <lockstep/checkpoints.hpp>
#include <lockstep/communicator.hpp>
#include <lockstep/config.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/env.hpp>
#include <lockstep/error.hpp>
#include <lockstep/events.hpp>
#include <lockstep/health.hpp>
#include <lockstep/learning.hpp>
#include <lockstep/operation.hpp>
#include <lockstep/random.hpp>
#include <lockstep/runtime.hpp>
#include <lockstep/safetensors.hpp>
#include <lockstep/seeding.hpp>
#include <lockstep/settings.hpp>
#include <lockstep/shape.hpp>
#include <lockstep/state.hpp>
#include <lockstep/stop_request.hpp>
#include <lockstep/tensor.hpp>

#include "expect.hpp"

namespace {

namespace fs = std::filesystem;
namespace ls = lockstep;
using Floats = std::vector<float>;
using Integers = std::vector<std::int64_t>;

bool is(const ls::Tensor& x, const Floats& values) { return x.to_vector() == values; }

void instructions(const ls::Runtime& runtime) {
  const ls::Buffer a = runtime.allocate(2 * sizeof(int));
  const ls::Buffer b = runtime.allocate(a.size());
  std::vector<int> values{3, 4};
  runtime.write(a, std::as_bytes(std::span(values)));
  runtime.copy(b, a);
  runtime.submit("add", ls::reads<int>(a), ls::updates<int>(b),
                 [](std::span<const int> from, std::span<int> to) { to[0] += from[1]; });
  runtime.read(std::as_writable_bytes(std::span(values)), b);
  EXPECT(values == std::vector{7, 4});
  EXPECT(a.slice(4, 4).offset() == 4 && a.slice(4, 4).overlaps(a) && !a.overlaps(b));
  EXPECT(a.runtime() == runtime && a && !ls::Buffer());

  bool is_deleted = false;
  runtime.copy(runtime.wrap(values.data(), a.size(), [&] { is_deleted = true; }), a);
  runtime.wait();
  EXPECT(is_deleted && values == std::vector{3, 4});

  runtime.submit("broken", ls::writes(a), [](auto) { throw std::runtime_error("no luck"); });
  std::string culprit;
  try {
    runtime.wait(a);
  } catch (const ls::InstructionError& error) {
    culprit = error.instruction();
    EXPECT(error.code() == ls::ErrorCode::failed && error.rank() == -1);
    EXPECT(ls::as_error(error.cause()).what() == std::string("no luck"));
  }
  EXPECT(culprit == "broken");
  EXPECT(ls::exit_status(ls::Error(ls::ErrorCode::stopped, "saved")) == ls::kStoppedStatus);
}

void events() {
  ls::Events set;
  ls::Event& tick = set["tick"];
  std::string heard;
  const auto note = [&](const std::any& payload) { heard += std::any_cast<char>(payload); };
  tick.listen({.name = "even", .function = note, .filter = ls::every(2), .order = 1});
  const ls::Event::ListenerId first = tick.listen({"first", note, ls::once(1)});
  for (const char letter : {'a', 'b', 'c'}) tick.emit(letter);
  const ls::Events::State saved = set.save();
  tick.remove(first);
  tick.emit_to_all('d');
  EXPECT(heard == "abd" && tick.emissions() == 4);
  set.restore(saved);
  set.clear();
  EXPECT(tick.emissions() == 3 && !tick.has_listeners());
}

void tensors(const ls::Runtime& runtime) {
  const ls::Tensor x = ls::tensor(runtime, Floats{1, -2, 3, 4, 5, -6}, {2, 3});
  EXPECT(describe(x) == "f32[2, 3]" && x.elements() == 6 && x.type() == ls::type_of<float>());
  EXPECT(x.shape().axes() == 2 && x.shape()[-1] == 3 && x.shape().sizes()[0] == 2);
  EXPECT(to_string(x.shape().without(0).prepend(5)) == "[5, 3]" && size_of(ls::Type::bf16) == 2);
  EXPECT(is(x.reshape({6}).slice(1, 3), {-2, 3}) && is(copy(x[1]), {4, 5, -6}));
  EXPECT(is(ls::Tensor(x.buffer().slice(0, 8), ls::Shape{2}), {1, -2}));

  const ls::Tensor two = ls::empty(runtime, {3});
  fill(two, 2);
  EXPECT(is(add(x[0], two), {3, 0, 5}) && is(subtract(x[0], two), {-1, -4, 1}));
  EXPECT(is(multiply(x[0], two), {2, -4, 6}) && is(divide(x[0], two), {0.5, -1, 1.5}));
  EXPECT(is(clamp(x[0], 0, 2), {1, 0, 2}) && is(scale(two, 0.5, into(two)), {1, 1, 1}));
  EXPECT(is(matmul(x, x, ls::Transpose::b), {14, -24, -24, 77}));
  EXPECT(sum(x).item() == 5 && is(sum(x, 0), {5, 3, -3}) && is(max(x, 1), {3, 5}));
  EXPECT(argmax(x).item<std::int64_t>() == 4);
  EXPECT(ls::convert<float>(cast(x, ls::Type::f16).to_vector<ls::Half>()[1]) == -2);
  EXPECT(is(gather_rows(x, ls::tensor(runtime, Integers{1})), {4, 5, -6}));
  EXPECT(fails_with(ls::ErrorCode::invalid_argument, [&] { add(x, two); }));
  runtime.submit("negate", reads(x[0]), writes(two), [](auto from, auto to) {
    std::ranges::transform(from, to.begin(), std::negate());
  });
  EXPECT(is(two, {-1, 2, -3}));

  const ls::Operation by_name(runtime, "lks.scale");
  EXPECT(by_name.supports(ls::Type::f32) && by_name.signature().starts_with("write y"));
  by_name(ls::Type::f32, {two, x[1], 3, 2.0});
  EXPECT(is(two, {8, 10, -12}));
}

void learning(const ls::Runtime& runtime) {
  const ls::Tensor x = ls::tensor(runtime, Floats{1, -2}, {1, 2});
  EXPECT(is(relu(add_bias(x, ls::ones(runtime, {2}))), {2, 0}));
  EXPECT(is(relu_backward(x, relu(x)), {1, 0}));
  const ls::Tensor logits = ls::zeros(runtime, {1, 2});
  const ls::Tensor labels = ls::zeros(runtime, {1}, ls::Type::i64);
  EXPECT(std::abs(softmax_cross_entropy(logits, labels).item() - std::log(2.0)) < 1e-4);
  EXPECT(std::abs(softmax_cross_entropy_backward(logits, labels, 4)[0][1].item() - 2) < 1e-4);

  const ls::Tensor weight = ls::zeros(runtime, {1, 2});
  sgd_step(weight, copy(x), x, {.rate = 0.5, .momentum = 1, .weight_decay = 0});
  EXPECT(is(weight, {-1, 2}));
  adamw_step(weight, copy(logits), copy(logits), x, 1,
             {.rate = 1, .beta1 = 0.5, .beta2 = 0.75, .epsilon = 1e-20, .weight_decay = 0});
  EXPECT(is(weight, {-2, 3}));
}

// A checkpoint holds places in streams, so their values are part of its format.
void random_values(const ls::Runtime& runtime) {
  ls::RandomStream stream = ls::RandomStream(7, "noise", 1).derive("step", 2);
  const ls::RandomStream start(stream.position());
  EXPECT(stream.next() == 7312814199389768147U);
  EXPECT(stream.next_below(1000) == 587);
  const ls::Tensor x = ls::empty(runtime, {2});
  fill_uniform(x, stream = start, 0, 1 << 24);
  EXPECT(is(x, {16191305, 6650965}));
  fill_normal(x, stream = start, 10, 2);
  EXPECT(std::abs(x[0].item() - 5.8783) < 1e-3);
  EXPECT(is(dropout(ls::ones(runtime, {4}), 0.5, stream = start), {2, 0, 0, 0}));
  const ls::RandomPosition before = runtime.random().take(4);
  EXPECT(runtime.random().position().counter == before.counter + 1);
  EXPECT(is(ls::uniform(runtime, {1}, 3, 3), {3}) && is(ls::normal(runtime, {1}, 5, 0), {5}));
}

void collectives(const ls::Communicator& world) {
  const bool is_first = world.rank() == 0;
  const int other = 1 - world.rank();
  const auto own = [&] {
    return ls::tensor(world.runtime(), is_first ? Floats{1, 2} : Floats{10, 20});
  };
  ls::Tensor x;
  world.all_reduce(x = own());
  EXPECT(is(x, {11, 22}));
  world.broadcast(x = own(), 1);
  EXPECT(is(x, {10, 20}));
  world.reduce(x = own(), 1, ls::Reduction::min);
  EXPECT(is(x, {1, 2}));
  EXPECT(world.reduce_scatter(own(), ls::Reduction::product).item() == (is_first ? 10 : 40));
  EXPECT(is(world.all_gather(own()), {1, 2, 10, 20}));
  EXPECT(is(world.all_to_all(own()), is_first ? Floats{1, 10} : Floats{2, 20}));
  world.send_receive(own(), other, x, other);
  EXPECT(is(x, is_first ? Floats{10, 20} : Floats{1, 2}));
  is_first ? world.send(x, other) : world.receive(x, other);
  EXPECT(is(x, {10, 20}));

  const ls::Range held = world.shards_held(3);
  EXPECT(held == ls::part_of(3, world.size(), world.rank()));
  EXPECT(is(world.shard_sum(std::vector(held.size(), own()), 3), {12, 24}));
  EXPECT(world.group({1, 0}).rank() == other);

  ls::StopRequest stop(world);
  EXPECT(!stop.is_agreed());
  if (!is_first) stop.request();
  EXPECT(stop.is_agreed());
  EXPECT(ls::seed_everything(world, 12, true) == 12 && world.runtime().settings().seed == 12);
  world.barrier();
}

void files(const ls::Communicator& world, const fs::path& folder) {
  const ls::Runtime& runtime = world.runtime();
  ls::State state{{"field", ls::ones(runtime, {2})}, {"name", "heat"}};
  state["limits"] = ls::State::from_json(R"({"most": 3})");
  state["history"].push_back(0.5);
  EXPECT(state.at("limits").json() == R"({"most":3})" && state.find("other") == nullptr);

  ls::CheckpointStore store(world, folder / "saved", {.last = 1, .best = 1});
  EXPECT(!store.load_latest());
  for (const int step : {1, 2, 3}) store.save(step, state.to(runtime), -step);
  const ls::Checkpoint latest = store.load_latest().value_or(ls::Checkpoint{});
  EXPECT(latest.step == 3 && is(latest.state.at("field").as<ls::Tensor>(), {1, 1}));
  EXPECT(latest.state.at("history").as<ls::State::List>().at(0).as<double>() == 0.5);
  const std::vector<ls::CheckpointInfo> kept = ls::list_checkpoints(folder / "saved");
  EXPECT(kept.size() == 2 && kept[0].score == -1);
  EXPECT(ls::load_checkpoint(runtime, kept[0].path).state.at("name").as<std::string>() == "heat");

  if (world.rank() != 0) return;
  ls::check_can_save(folder / "model");
  ls::save_safetensors(folder / "model", {{"x", ls::ones(runtime, {1})}});
  EXPECT(is(ls::load_safetensors(runtime, folder / "model").at("x"), {1}));
  EXPECT(fs::exists(ls::save_setting("timeout", "12", ls::ConfigFile::fallback)));
  EXPECT(ls::Env().settings().timeout.count() == 12);
  ls::forget_setting("timeout");
  EXPECT(ls::Env().settings().timeout.count() != 12);
}

void run(const fs::path& folder) {
  ls::Env env({.backend = "cpu",
               .device = 0,
               .threads = 2,
               .seed = 7,
               .timeout = 60,
               .log_level = ls::LogLevel::warning,
               .transport = ls::Transport::shm,
               .window_bytes = 1 << 20});
  const ls::Placement& place = env.settings().placement;
  EXPECT(env.settings().backend == "cpu" && env.threads() == 2 && place.world_size == 2);
  EXPECT((env.device().flags & LKS_DEVICE_HOST_ADDRESSABLE) != 0);
  EXPECT(!ls::health(env).lost.value_or(false) && !ls::numa_node(env));
  env.log(ls::LogLevel::debug, "starting");
  const ls::Communicator world = ls::join(env);
  EXPECT(world.rank() == place.rank);

  instructions(env);
  events();
  tensors(env);
  learning(env);
  random_values(env);
  collectives(world);
  files(world, folder);

  int endings = 0;
  for (const auto name : {ls::kEnvClosing, ls::kEnvStopped, ls::kEnvAborted})
    env.events()[name].listen({"count", [&](const std::any&) { ++endings; }});
  env.close();
  env.abort();
  EXPECT(endings == 2 && env.phase() == ls::Phase::closed);
}

}  // namespace

int main(int count, char** arguments) {
  return count != 2 ? 2 : status_of([&] { run(arguments[1]); });
}
