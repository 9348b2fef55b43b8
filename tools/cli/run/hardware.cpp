#include "run/hardware.hpp"

#include <fmt/format.h>

#include <stdexcept>

#include <lockstep/error.hpp>

#include "run/guard.hpp"

namespace lockstep::cli {
namespace {

// A wrong setting is for the ranks to report, since their program may never read it.
DeviceList devices_if_any(const std::string& backend = "") {
  try {
    return list_devices(backend);
  } catch (const Error& error) {
    return {"", {}, error.what(), {}};
  }
}

void bind_if_possible(RankPlace& place, int node) {
  try {
    place.binding.emplace(node);
  } catch (const std::invalid_argument& error) {
    say(fmt::format("warning: {}", error.what()));
  }
}

void bind(RankPlace& place, int node) {
  try {
    place.binding.emplace(node);
  } catch (const std::invalid_argument& error) {
    throw Error(ErrorCode::invalid_setting, error.what());
  }
}

}  // namespace

const std::vector<RankPlace>& Hardware::place_ranks() {
  baseline_ = {devices_if_any(), read_host()};
  const DeviceList& list = baseline_.devices;
  std::vector<DeviceRecord> usable = list.devices;
  const bool chooses = options_.is_elastic && !list.chosen &&
                       ((!usable.empty() && usable.front().is_accelerator) || !lost_.empty());
  if (chooses)
    std::erase_if(usable, [&](const DeviceRecord& device) {
      return device.is_lost == true || lost_.contains(device.identity);
    });
  if (list.chosen)
    std::erase_if(usable, [&](const DeviceRecord& device) { return device.index != list.chosen; });

  places_.clear();
  places_.resize(chooses ? std::min<std::size_t>(options_.most_ranks, usable.size())
                         : options_.most_ranks);
  used_.clear();
  for (std::size_t rank = 0; rank < places_.size(); ++rank) {
    const DeviceRecord* device = usable.empty() ? nullptr : &usable[rank % usable.size()];
    if (device != nullptr) used_.insert(device->identity);
    if (device != nullptr && chooses) places_[rank].device = device->index;
    if (device != nullptr && device->is_accelerator) places_[rank].accelerator = device->identity;
    if (options_.numa_node) {
      bind(places_[rank], *options_.numa_node);
    } else if (options_.binds && device != nullptr && device->numa_node) {
      bind_if_possible(places_[rank], *device->numa_node);
    }
  }
  return places_;
}

void Hardware::lose_device_of(int local_rank) {
  if (local_rank >= 0 && local_rank < std::ssize(places_) &&
      !places_[local_rank].accelerator.empty())
    lost_.insert(places_[local_rank].accelerator);
}

Findings Hardware::examine(const std::string& backend) {
  if (!backend.empty() &&
      backend != baseline_.devices.backend) {  // The program has chosen its own.
    baseline_.devices = devices_if_any(backend);
    used_.clear();
    for (const DeviceRecord& device : baseline_.devices.devices) {
      if (device.index < std::ssize(places_)) used_.insert(device.identity);
    }
  }
  Findings findings = cli::examine(baseline_, used_, options_.health_check);
  end_descendants();
  for (const Finding& finding : findings) {
    if (finding.status == Finding::Status::fault && !finding.device.empty())
      lost_.insert(finding.device);
  }
  return findings;
}

}  // namespace lockstep::cli
