// A stand-in for the CUDA runtime's host API.
#pragma once

#include "simulator/runtime.hpp"

#define CUDART_VERSION 13000  // NOLINT(modernize-macro-to-enum)

#define SIM_NAME(name) cuda##name
#include "simulator/runtime-inl.hpp"
#undef SIM_NAME

using cudaDeviceProp = sim::Properties;
using cudaPointerAttributes = sim::PointerAttributes;

inline const bool kSimulatesCuda = sim::choose(sim::Flavour::cuda);
inline constexpr int cudaMemoryTypeDevice = 2;
inline constexpr int cudaMemoryTypeManaged = 3;
inline constexpr unsigned cudaHostAllocMapped = 2;
inline constexpr auto cudaHostAlloc = sim::allocate_pinned;
inline constexpr auto cudaFreeHost = sim::release;
