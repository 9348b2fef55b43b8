#include "env/transfers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <vector>

#include "env/core.hpp"

namespace lockstep {
namespace detail {
namespace {

bool is_staging(const Buffer& buffer) {
  return Internals::allocation(buffer)->kind == MemoryKind::staging;
}

// Copies on whichever stream the two sides call for. At most one of them is staging memory.
void transfer(const Runtime& runtime, std::string_view name, const Buffer& to, const Buffer& from) {
  Core& core = Internals::core(runtime);
  Lane lane = Lane::compute;
  if (is_staging(from)) lane = Lane::upload;
  if (is_staging(to)) lane = Lane::download;
  auto move_bytes = [&backend = core.device.backend(), lane](const Context& context) {
    const Binding& target = context.bindings[0];
    const Binding& source = context.bindings[1];
    if (target.size == 0) return;
    if (lane == Lane::upload) {
      call("", backend.upload, context.stream, target.device, source.host, target.size);
    } else if (lane == Lane::download) {
      call("", backend.download, context.stream, target.host, source.device, target.size);
    } else {
      call("", backend.copy, context.stream, target.device, source.device, target.size);
    }
  };
  const std::array<Use, 2> uses{{{&to, Access::write}, {&from, Access::read}}};
  core.scheduler.submit({name, lane, uses, task_of(move_bytes)});
}

void check_sides(const Runtime& runtime, std::string_view name, const Buffer& buffer,
                 std::size_t to, std::size_t from) {
  check_owner(runtime, name, buffer);
  if (to == from) return;
  throw Error(ErrorCode::invalid_argument,
              fmt::format("{}: the source has {} bytes and the target {}", name, from, to));
}

// The host's copy is several times slower than a device's link, so the workers share it.
void copy_on_host(const Runtime& runtime, std::byte* to, std::span<const std::byte> from) {
  // The C library writes past the cache, which is faster, only in a copy that is large.
  const std::size_t size = std::max(std::size_t{1} << 20U, from.size() / runtime.threads() + 1);
  auto piece = [&](std::uint64_t index) {
    const auto rest = from.subspan(index * size);
    std::copy_n(rest.data(), std::min(size, rest.size()), to + index * size);
  };
  const auto run = [](void* self, std::uint64_t index) {
    (*static_cast<decltype(piece)*>(self))(index);
  };
  Internals::core(runtime).pool.loops.run((from.size() + size - 1) / size, run, &piece);
}

}  // namespace

void run_staged(const Runtime& runtime, const Instruction& instruction,
                const std::function<void(const Instruction&)>& run) {
  // Uses that overlap must share their copy, as they would share the memory itself. Others must
  // not, or the bytes between them would be staged too, and with them a failure there.
  struct Region {
    Buffer device;
    Buffer staging{};
  };
  std::vector<Region> regions;
  for (const Use& use : instruction.uses) {
    if (use.access == Access::order) continue;
    Buffer merged = *use.buffer;
    for (auto region = regions.begin(); region != regions.end();) {
      if (region->device == merged || region->device.overlaps(merged)) {
        merged = Internals::hull(merged, region->device);
        regions.erase(region);
        region = regions.begin();
      } else {
        ++region;
      }
    }
    regions.push_back({merged});
  }
  for (Region& region : regions)
    region.staging = allocate(runtime, MemoryKind::staging, region.device.size());

  std::vector<Buffer> copies;
  std::vector<Use> uses;
  copies.reserve(instruction.uses.size());
  for (const Use& use : instruction.uses) {
    const Buffer& buffer = *use.buffer;
    if (use.access == Access::order) {
      uses.push_back(use);
      continue;
    }
    const auto region = std::ranges::find_if(regions, [&](const Region& candidate) {
      return candidate.device == buffer || candidate.device.overlaps(buffer);
    });
    const Buffer& copy = copies.emplace_back(
        region->staging.slice(buffer.offset() - region->device.offset(), buffer.size()));
    uses.push_back({&copy, use.access});
    if (use.access != Access::write) transfer(runtime, instruction.name, copy, buffer);
  }
  run({instruction.name, instruction.lane, uses, instruction.task, true});
  for (std::size_t i = 0; i < uses.size(); ++i) {
    if (uses[i].access == Access::read || uses[i].access == Access::order) continue;
    transfer(runtime, instruction.name, *instruction.uses[i].buffer, *uses[i].buffer);
  }
}

}  // namespace detail

void Runtime::write(const Buffer& to, std::span<const std::byte> from) const {
  detail::check_sides(*this, "write", to, to.size(), from.size());
  const Buffer staging = detail::allocate(*this, detail::MemoryKind::staging, from.size());
  detail::copy_on_host(*this, detail::host_address(staging), from);
  detail::transfer(*this, "write", to, staging);
}

void Runtime::read(std::span<std::byte> to, const Buffer& from) const {
  detail::check_sides(*this, "read", from, to.size(), from.size());
  const Use use{&from, Access::read};
  detail::await(*this, {&use, 1}, [this, &to](const detail::Context& context) {
    detail::copy_on_host(*this, to.data(), {context.bindings[0].host, to.size()});
  });
}

void Runtime::copy(const Buffer& to, const Buffer& from) const {
  detail::check_owner(*this, "copy", from);
  detail::check_sides(*this, "copy", to, to.size(), from.size());
  if (to.overlaps(from))
    throw Error(ErrorCode::invalid_argument, "copy: the source and the target overlap");
  detail::transfer(*this, "copy", to, from);
}

}  // namespace lockstep
