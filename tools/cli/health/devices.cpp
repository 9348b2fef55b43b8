#include "health/devices.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>
#include <future>

#include <lockstep/arithmetic.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/env.hpp>
#include <lockstep/operation.hpp>
#include <lockstep/os/child.hpp>
#include <lockstep/os/text.hpp>

#include "settings/current.hpp"

namespace lockstep::cli {
namespace {

using enum Finding::Status;
using Json = nlohmann::json;

constexpr std::chrono::seconds kTestPatience{60};
constexpr int kCannotTell = 3;

template <class T>
std::optional<T> known(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<T>());
}

void test_memory(const Env& env) {
  std::vector<std::uint64_t> words(
      std::min<std::size_t>(16 << 20, env.device().largest_allocation) / sizeof(std::uint64_t));
  std::vector<std::uint64_t> back(words.size());
  const Buffer first = env.allocate(std::span(words).size_bytes());
  const Buffer second = env.allocate(first.size());
  for (const std::uint64_t flip :
       {std::uint64_t{0}, ~std::uint64_t{0}}) {  // So that each bit takes both values.
    for (std::size_t i = 0; i < words.size(); ++i) words[i] = i * 0x9E3779B97F4A7C15U ^ flip;
    env.write(first, std::as_bytes(std::span(words)));
    env.copy(second, first);
    env.read(std::as_writable_bytes(std::span(back)), second);
    if (back != words)
      throw Error(ErrorCode::device_lost, "its memory gives back other bytes than it was given");
  }
}

// Small whole numbers, whose products add up exactly in any order.
void test_arithmetic(const Env& env) {
  constexpr std::int64_t kEdge = 128;
  if (!Operation(env, "lks.matmul").supports(Type::f32)) return;
  std::vector<float> values(kEdge * kEdge);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i * i % 7) - 3;
  const Tensor x = tensor(env, values, {kEdge, kEdge});
  const std::vector<float> product = add(matmul(x, x), x).to_vector();
  for (std::int64_t i = 0; i < kEdge * kEdge; ++i) {
    float wanted = values[i];
    for (std::int64_t k = 0; k < kEdge; ++k)
      wanted += values[i / kEdge * kEdge + k] * values[k * kEdge + i % kEdge];
    if (product[i] != wanted)
      throw Error(ErrorCode::device_lost, "it gives a wrong matrix product");
  }
}

Finding test_device(const std::string& backend, const DeviceRecord& device) {
  const auto child = os::run_child({std::filesystem::read_symlink("/proc/self/exe"), "doctor",
                                    "--test-here", backend, std::to_string(device.index)},
                                   kTestPatience);
  Finding finding{fmt::format("test of {}", device.identity), fault, os::trimmed(child.output),
                  device.identity};
  if (child.timed_out) {
    finding.detail = fmt::format("it hangs for more than {} s", kTestPatience.count());
  } else if (child.signal != 0) {
    finding.detail = fmt::format("it crashes ({})", strsignal(child.signal));
  } else if (child.status != 1) {
    finding.status = child.status == 0 ? ok : unknown;
  }
  return finding;
}

Finding judge_health(const DeviceRecord* before, const DeviceRecord& now) {
  Finding finding{fmt::format("health of {}", now.identity), now.is_lost ? ok : unknown, now.detail,
                  now.identity};
  const std::int64_t errors = now.uncorrected_errors.value_or(0);
  if (now.is_lost == true) {
    finding.status = before != nullptr && before->is_lost == true ? note : fault;
  } else if (errors > 0) {
    const std::int64_t earlier =
        before != nullptr ? before->uncorrected_errors.value_or(errors) : errors;
    finding.status = errors > earlier ? fault : note;
    finding.detail =
        fmt::format("{} uncorrected memory errors, of which {} are new", errors, errors - earlier);
  }
  return finding;
}

}  // namespace

DeviceList list_devices(const std::string& backend) {
  const detail::Choice choice = detail::chosen_backend();
  DeviceList list{backend.empty() ? choice.backend : backend, {}, "", choice.device};
  if (list.backend == "cpu") {  // Every job starts with this, and a probe would say no more.
    list.devices.push_back({0, "cpu:0", false, {}, {}, {}, "the backend reports none"});
    return list;
  }
  const Json plugin =
      Json::parse(detail::probe_plugin(detail::plugin_named(list.backend, detail::Config({}))));
  list.obstacle = plugin.at("reason");
  for (const Json& device : plugin.value("devices", Json::array())) {
    const int index = static_cast<int>(list.devices.size());
    const Json& health = device.at("health");
    list.devices.push_back({index,
                            known<std::string>(device.at("pci_address"))
                                .value_or(fmt::format("{}:{}", list.backend, index)),
                            device.at("accelerator"), known<int>(device.at("numa_node")),
                            known<bool>(health.at("lost")),
                            known<std::int64_t>(health.at("uncorrected_errors")),
                            health.at("detail")});
  }
  return list;
}

Findings examine_devices(const DeviceList& before, const DeviceList& now,
                         const std::set<std::string>& used) {
  const auto find = [](const DeviceList& list, const std::string& identity) {
    const auto found = std::ranges::find(list.devices, identity, &DeviceRecord::identity);
    return found != list.devices.end() ? &*found : nullptr;
  };
  Findings findings;
  if (used.empty())
    findings.push_back({fmt::format("devices of {}", now.backend), unknown, now.obstacle});
  std::vector<std::future<Finding>> tests;
  for (const std::string& identity : used) {
    const DeviceRecord* device = find(now, identity);
    if (device == nullptr) {
      findings.push_back({"health of " + identity, fault,
                          now.obstacle.empty() ? "it has vanished" : now.obstacle, identity});
      continue;
    }
    findings.push_back(judge_health(find(before, identity), *device));
    if (device->is_lost != true)
      tests.push_back(std::async(std::launch::async, test_device, now.backend, *device));
  }
  for (auto& test : tests) findings.push_back(test.get());
  return findings;
}

int test_device_here(const std::string& backend, int index) {
  try {
    Env env({.backend = backend,
             .device = index,
             .threads = 1,
             .log_level = LogLevel::error,
             .trace = ""});
    test_memory(env);
    test_arithmetic(env);
    env.close();
    return 0;
  } catch (const Error& error) {
    fmt::print("{}\n", error.what());
    // It may just be full, or taken by another job.
    return error.code() == ErrorCode::device_lost ? 1 : kCannotTell;
  }
}

}  // namespace lockstep::cli
