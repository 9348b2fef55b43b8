// A stand-in for the HIP runtime's host API.
#pragma once

#include "simulator/runtime.hpp"

#define HIP_VERSION_MAJOR 6  // NOLINT(modernize-macro-to-enum)

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] int hipRuntimeGetVersion(int* version);

#define SIM_NAME(name) hip##name
#include "simulator/runtime-inl.hpp"
#undef SIM_NAME

using hipDeviceProp_t = sim::Properties;
using hipPointerAttribute_t = sim::PointerAttributes;
using hipUUID = sim::Uuid;

inline const bool kSimulatesHip = sim::choose(sim::Flavour::hip);
inline constexpr auto hipErrorNoBinaryForGpu = sim::kNoCode;
inline constexpr unsigned hipHostMallocMapped = 2;
inline constexpr unsigned hipHostMallocCoherent = 0x40000000;
inline constexpr auto hipHostMalloc = sim::allocate_pinned;
inline constexpr auto hipHostFree = sim::release;
inline constexpr auto hipDeviceGetUuid = sim::get_uuid;
