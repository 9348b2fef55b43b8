// The checks of operations: one for each, and those that concern them all.
#include <algorithm>

#include <lockstep/plugin/operations.h>

#include "check/checks.hpp"
#include "check/operation_test.hpp"

namespace lockstep::check {
namespace {

const lks_operation* find_operation(const BarePlugin& plugin, std::string_view name) {
  const auto entry = std::ranges::find(plugin.tables.operations, name, &lks_operation::name);
  return entry != plugin.tables.operations.end() ? &*entry : nullptr;
}

// A plugin may have none of the core set. One that has a part of it has forgotten the rest.
[[noreturn]] void conclude_on_missing(const BarePlugin& plugin, const Reference& reference) {
  if (!reference.is_core) conclude(kNotSupported, "the core set stands in for it");
  const bool has_any = std::ranges::any_of(
      plugin.tables.operations,
      [](const lks_operation& entry) { return std::string_view(entry.name).starts_with("lks."); });
  conclude(has_any ? kFail : kNotSupported,
           "it is missing from the core set, which training needs");
}

std::string check_operation(const BarePlugin& plugin, const Reference& reference) {
  const lks_operation* entry = find_operation(plugin, reference.name);
  if (entry == nullptr) conclude_on_missing(plugin, reference);
  if (plugin::detail::parse_signature(entry->signature) !=
      plugin::detail::parse_signature(reference.signature))
    fail(R"(its signature is "{}", but must be "{}")", entry->signature, reference.signature);

  // Threads share a synchronous stream. With asynchronous ones, each has opened the device.
  Fixture fixture(plugin);
  std::optional<Fixture> second;
  Fixture& beside = fixture.has(LKS_DEVICE_ASYNCHRONOUS) ? second.emplace(plugin) : fixture;
  std::string lacking;
  for (lks_type type = 0; type < plugin::kTypeCount; ++type) {
    const bool is_declared = (entry->types & LKS_BIT(type)) != 0;
    const bool is_defined = (reference.types & LKS_BIT(type)) != 0;
    if (is_declared && !is_defined)
      fail("it is declared for {}, for which it has no definition", plugin::type_name(type));
    if (is_defined && !is_declared)
      lacking.append(lacking.empty() ? "it lacks " : ", ").append(plugin::type_name(type));
    if (!is_declared) continue;
    const OperationTest test(fixture, *entry, reference.signature, type);
    reference.try_it(test);
    test.expect_independence(OperationTest(beside, *entry, reference.signature, type));
  }
  return lacking;
}

std::string check_arithmetic(const BarePlugin& plugin) {
  const std::uint32_t version = Fixture(plugin).arithmetic();
  if (version == LKS_ARITHMETIC_VERSION) return fmt::format("version {}", version);
  conclude(kNotSupported,
           version == 0 ? "it declares none" : fmt::format("version {} is unknown here", version));
}

// One word for each operation whose definition leaves a choice: "NAME=DIGEST".
std::string digest_operations(const BarePlugin& plugin) {
  Fixture fixture(plugin);
  const auto values = [](int64_t count) {
    return Array::of(LKS_F32, noise(LKS_F32, count, count));
  };
  const auto result = [](int64_t count) { return exactly(Array::of(LKS_F32, Doubles(count))); };
  std::string words;
  const auto digest = [&](const char* name, const char* signature,
                          const std::vector<Arguments>& calls) {
    const lks_operation* entry = find_operation(plugin, name);
    if (entry == nullptr || (entry->types & plugin::kF32) == 0 ||
        plugin::detail::parse_signature(entry->signature) !=
            plugin::detail::parse_signature(signature))
      return;
    std::size_t all = 0;
    for (const Arguments& call : calls)
      all = all * 31 + OperationTest(fixture, *entry, signature, LKS_F32).digest(call);
    words += fmt::format("{}={:x} ", name, all);
  };
  const auto product = [&](int64_t m, int64_t n, int64_t k, bool flip_a, bool flip_b) {
    return Arguments{result(m * n), values(m * k), values(k * n), m, n, k, flip_a, flip_b};
  };
  digest(LKS_OP_MATMUL, {product(32, 64, 784, false, true), product(64, 128, 32, true, false),
                         product(128, 128, 128, false, false)});
  digest(LKS_OP_SUM,
         {{result(1), values(70'001), 1, 70'001, 1}, {result(130), values(78'000), 1, 600, 130}});
  const Array labels = Array::of_indices(std::vector<int64_t>(20));
  digest(LKS_OP_SOFTMAX_CROSS_ENTROPY, {{result(20), values(20'000), labels, 20, 1000}});
  digest(LKS_OP_SOFTMAX_CROSS_ENTROPY_BACKWARD,
         {{result(20'000), values(20'000), labels, 20, 1000, 1.0}});
  digest(LKS_OP_NORMAL, {{result(1000), 1000, 0.0, 1.0, 1, 2, 3}});
  if (words.empty()) conclude(kNotSupported, "it has no operation that leaves a choice");
  return words;
}

// Runs of scaling in place, whose factors, places and lengths change: what a kept graph must
// follow.
std::string check_graphs(const BarePlugin& plugin) {
  const auto& graphs = plugin.tables.graphs;
  const lks_operation* scale = find_operation(plugin, "lks.scale");
  if (!graphs || scale == nullptr) conclude(kNotSupported, "");
  const Fixture fixture(plugin);
  if (graphs->is_enabled(fixture.device()) == 0)
    conclude(kNotSupported, "its options turn them off");
  constexpr int64_t kCount = 3000;
  Doubles expected = noise(LKS_F32, kCount, 1);
  const auto memory = fixture.holding(fixture.stream(), Array::of(LKS_F32, expected).bytes);
  for (int round = 0; round < 24; ++round) {
    entering("capture_begin");
    graphs->capture_begin(fixture.stream());
    for (int place = 0; place < (round % 8 == 7 ? 5 : 4); ++place) {
      const int64_t first = round % 5 == 4 ? round : 0;
      const int64_t count = round % 6 == 5 ? 300 : kCount - first;
      const double factor = 1 + 0.1 * place - (round % 4 == 3 ? 0.01 * round : 0);
      const lks_buffer part{memory.get(), first * sizeof(float)};
      const std::array<lks_argument, 4> arguments{
          {{.buffer = part}, {.buffer = part}, {.integer = count}, {.real = factor}}};
      const lks_call scaling{sizeof(lks_call), LKS_F32, arguments.data(), scale->data};
      call(scale->name, scale->run, fixture.stream(), &scaling);
      for (int64_t i = first; i < first + count; ++i)
        expected[i] = single(expected[i]) * single(factor);
    }
    call("capture_end", graphs->capture_end, fixture.stream());
  }
  expect_exactly(
      "after 24 runs of lks.scale",
      {LKS_F32, fixture.read(fixture.stream(), {memory.get(), 0}, kCount * sizeof(float))},
      Array::of(LKS_F32, expected));
  return {};
}

}  // namespace

Check own_operation_check(const std::string& name) {
  const auto run = [name](const BarePlugin& plugin) -> std::string {
    const auto entry = std::ranges::find(plugin.tables.operations, name, &lks_operation::name);
    if (entry == plugin.tables.operations.end())
      fail("there is no check or operation named \"{}\"", name);
    Fixture fixture(plugin);
    for (lks_type type = 0; type < plugin::kTypeCount; ++type) {
      if ((entry->types & LKS_BIT(type)) != 0)
        OperationTest(fixture, *entry, entry->signature, type).expect_repetition();
    }
    return "it has no reference, so it was only run twice";
  };
  return {name, "It stays within its buffers, and gives the same bits each time", "stream_order",
          run};
}

Checks operation_checks() {
  Checks checks{{"arithmetic", "It says which version of the arithmetic it keeps", "devices",
                 check_arithmetic}};
  for (const auto& references :
       {creation_references(), arithmetic_references(), product_references(),
        reduction_references(), learning_references()}) {
    for (const Reference& reference : references) {
      checks.push_back(
          {reference.name, "It gives what operations.h defines, and the same bits each time",
           "stream_order",
           [reference](const BarePlugin& plugin) { return check_operation(plugin, reference); }});
    }
  }
  // A choice between two orders, made anew by each process, goes unseen once in 2^15 checks.
  checks.push_back({"processes", "An operation gives the same bits in every process",
                    "stream_order", digest_operations, false, 16});
  checks.push_back({"graphs", "Operations that are captured give what they would one by one",
                    "stream_order", check_graphs});
  return checks;
}

}  // namespace lockstep::check
