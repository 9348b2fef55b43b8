// The calls that NCCL and RCCL share, declared here so that neither is needed to build the plugin.
#pragma once

#include <array>
#include <climits>
#include <cstddef>
#include <string>

#include "library.hpp"

namespace lockstep::gpu::nccl {

// The values and layouts of nccl.h. Version 2.17 is the first with all of them.
inline constexpr int kVersion = 21700;
inline constexpr int kOldest = 21900;  // Before it, an abort from another thread can hang.
enum Result : int { kSuccess = 0, kInProgress = 7 };
enum Type : int { kU8 = 1 };
enum Reduction : int { kSum = 0 };

struct Id {
  std::array<char, 128> bytes;
};

struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xCAFEBEEF;
  unsigned version = kVersion;
  int blocking = 0;
  std::array<int, 3> unset{INT_MIN, INT_MIN, INT_MIN};
  const char* network = nullptr;
};

using Comm = struct Opaque*;

// The last parameter of each collective is the stream.
struct Api {
  explicit Api(const std::string& name) : library(name) {
    int version = 0;
    if (get_version(&version) == kSuccess && version >= kOldest) return;
    throw plugin::Error(LKS_UNSUPPORTED, name + " is older than version 2.19");
  }

  Library library;
  Result (*get_version)(int*) = library["ncclGetVersion"];
  Result (*get_unique_id)(Id*) = library["ncclGetUniqueId"];
  Result (*init)(Comm*, int, Id, int, Config*) = library["ncclCommInitRankConfig"];
  Result (*get_async_error)(Comm, Result*) = library["ncclCommGetAsyncError"];
  Result (*finalize)(Comm) = library["ncclCommFinalize"];
  Result (*destroy)(Comm) = library["ncclCommDestroy"];
  Result (*abort)(Comm) = library["ncclCommAbort"];
  const char* (*get_error_string)(Result) = library["ncclGetErrorString"];
  const char* (*get_last_error)(Comm) = library["ncclGetLastError"];
  Result (*group_start)() = library["ncclGroupStart"];
  Result (*group_end)() = library["ncclGroupEnd"];
  Result (*send)(const void*, std::size_t, Type, int, Comm, void*) = library["ncclSend"];
  Result (*receive)(void*, std::size_t, Type, int, Comm, void*) = library["ncclRecv"];
  Result (*broadcast)(const void*, void*, std::size_t, Type, int, Comm,
                      void*) = library["ncclBroadcast"];
  Result (*all_gather)(const void*, void*, std::size_t, Type, Comm,
                       void*) = library["ncclAllGather"];
  Result (*all_reduce)(const void*, void*, std::size_t, Type, Reduction, Comm,
                       void*) = library["ncclAllReduce"];
};

}  // namespace lockstep::gpu::nccl
