// Compiles only if the plugin's own declarations match NCCL's header.
#include <nccl.h>

#include <cstddef>

#include "collectives/nccl.hpp"

namespace lockstep::gpu::nccl {

namespace {

constexpr bool same(int ours, int theirs) { return ours == theirs; }

}  // namespace

static_assert(same(kSuccess, ncclSuccess) && same(kInProgress, ncclInProgress) &&
              same(kSum, ncclSum));
static_assert(same(kU8, ncclUint8));
static_assert(sizeof(Id) == sizeof(ncclUniqueId) && kVersion == NCCL_VERSION(2, 17, 0));

constexpr ncclConfig_t kTheirs = NCCL_CONFIG_INITIALIZER;
static_assert(Config().magic == kTheirs.magic && Config().unset[0] == kTheirs.cgaClusterSize);
static_assert(offsetof(Config, version) == offsetof(ncclConfig_t, version));
static_assert(offsetof(Config, blocking) == offsetof(ncclConfig_t, blocking));
static_assert(offsetof(Config, network) == offsetof(ncclConfig_t, netName));

}  // namespace lockstep::gpu::nccl
