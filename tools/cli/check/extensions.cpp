// The small extensions: foreign memory, native handles and health.
#include <cstring>

#include "check/checks.hpp"

namespace lockstep::check {
namespace {

constexpr std::size_t kTestBytes = 1024;

template <class Table>
const Table& table_of(const std::optional<Table>& table) {
  if (!table) conclude(kNotSupported, "");
  return *table;
}

std::string check_foreign_memory(const BarePlugin& plugin) {
  const lks_foreign_memory& foreign = table_of(plugin.tables.foreign_memory);
  const Fixture fixture(plugin);
  const Bytes values = pattern(kTestBytes, 1);
  const auto memory = fixture.holding(fixture.stream(), values);
  void* address = nullptr;
  if (fixture.has(LKS_DEVICE_HOST_ADDRESSABLE))
    address = fixture.backend.memory_address(fixture.device(), memory.get());
  if (const auto& native = fixture.tables.native)
    address = native->address(fixture.device(), {memory.get(), 0});
  if (address == nullptr)
    conclude(kNotSupported, "it cannot be tried, since the plugin gives no addresses");

  lks_memory* wrapped = nullptr;
  call("wrap", foreign.wrap, fixture.device(), static_cast<std::byte*>(address) + 256, 512,
       &wrapped);
  expect_bytes("read through a wrap", fixture.read(fixture.stream(), {wrapped, 8}, 504),
               std::span(values).subspan(264));
  entering("unwrap");
  foreign.unwrap(fixture.device(), wrapped);
  expect_bytes("after unwrap", fixture.read(fixture.stream(), {memory.get(), 0}, kTestBytes),
               values);
  return {};
}

std::string check_native(const BarePlugin& plugin) {
  const lks_native& native = table_of(plugin.tables.native);
  const Fixture fixture(plugin);
  const auto memory = fixture.allocate(kTestBytes);
  entering("address");
  const auto* start = static_cast<std::byte*>(native.address(fixture.device(), {memory.get(), 0}));
  if (start == nullptr || native.address(fixture.device(), {memory.get(), 24}) != start + 24)
    fail("the address of offset 24 is not 24 bytes after that of offset 0");

  std::vector<void*> given;
  const auto body = [](void* list, void* stream) {
    static_cast<std::vector<void*>*>(list)->push_back(stream);
  };
  call("run", native.run, fixture.stream(), +body, &given);
  if (given.size() != 1) fail("run called its body {} times", given.size());

  lks_stream* wrapped = nullptr;
  call("stream_wrap", native.stream_wrap, fixture.device(), given[0], &wrapped);
  const auto event = fixture.create_event();
  fixture.record(wrapped, event.get());
  fixture.await(event.get());
  entering("stream_destroy");
  fixture.backend.stream_destroy(wrapped);
  fixture.write(fixture.stream(), {memory.get(), 0},
                Bytes(kTestBytes));  // The stream itself must have stayed.
  return native.api;
}

std::string check_health(const BarePlugin& plugin) {
  const lks_health& health = table_of(plugin.tables.health);
  lks_health_report report{};
  report.struct_size = sizeof(report);
  const lks_device_info info = describe_device(plugin, plugin.device);
  entering("read");
  health.read(info.pci_address, &report);
  if (std::memchr(report.detail, 0, sizeof(report.detail)) == nullptr)
    fail("its detail has no final NUL");
  if (report.state != LKS_HEALTH_PRESENT && report.state != LKS_HEALTH_UNKNOWN)
    fail("a device that works has the state {}: {}", report.state, report.detail);
  if (report.uncorrected_errors < -1) fail("it counts {} errors", report.uncorrected_errors);
  return report.detail;
}

}  // namespace

Checks extension_checks() {
  return {{"foreign_memory", "A wrap is the caller's memory, and unwrap leaves that alone",
           "copies", check_foreign_memory},
          {"native", "Native addresses and streams are those of the plugin's own handles", "copies",
           check_native},
          {"health", "A device that works is not reported as lost", "copies", check_health}};
}

}  // namespace lockstep::check
