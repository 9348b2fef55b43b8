// Frozen at version 1: never edit this file to follow a change.
//
// It compiles only while the present C headers agree with those of version 1 on every constant, and
// on the place and size of every member. A macro that has changed is an error of redefinition.
#include <cstddef>

#include <lockstep/plugin/abi.h>
#include <lockstep/plugin/operations.h>

#undef LOCKSTEP_PLUGIN_ABI_H
#undef LOCKSTEP_PLUGIN_OPERATIONS_H
#undef LKS_ABI_MINOR
#define lks_plugin_entry lks_plugin_entry_of_v1

namespace v1 {
#include "include/lockstep/plugin/abi.h"
#include "include/lockstep/plugin/operations.h"
}  // namespace v1

// NOLINTBEGIN(bugprone-sizeof-expression): some members are pointers.
#define MEMBER(Struct, name)                                            \
  static_assert(offsetof(Struct, name) == offsetof(v1::Struct, name) && \
                sizeof(Struct::name) == sizeof(v1::Struct::name))
#define CONSTANT(name) static_assert(int{name} == int{v1::name})

static_assert(sizeof(lks_buffer) == sizeof(v1::lks_buffer));
static_assert(sizeof(lks_argument) == sizeof(v1::lks_argument));

MEMBER(lks_error, struct_size);
MEMBER(lks_error, code);
MEMBER(lks_error, device_lost);
MEMBER(lks_error, rank);
MEMBER(lks_error, message);

MEMBER(lks_buffer, memory);
MEMBER(lks_buffer, offset);

MEMBER(lks_host, struct_size);
MEMBER(lks_host, context);
MEMBER(lks_host, log);
MEMBER(lks_host, option);
MEMBER(lks_host, parallel_for);

MEMBER(lks_store, struct_size);
MEMBER(lks_store, context);
MEMBER(lks_store, put);
MEMBER(lks_store, get);

MEMBER(lks_device_info, struct_size);
MEMBER(lks_device_info, flags);
MEMBER(lks_device_info, name);
MEMBER(lks_device_info, uuid);
MEMBER(lks_device_info, pci_address);
MEMBER(lks_device_info, memory_bytes);
MEMBER(lks_device_info, largest_allocation);
MEMBER(lks_device_info, alignment);

MEMBER(lks_backend, struct_size);
MEMBER(lks_backend, device_count);
MEMBER(lks_backend, device_describe);
MEMBER(lks_backend, device_open);
MEMBER(lks_backend, device_close);
MEMBER(lks_backend, memory_allocate);
MEMBER(lks_backend, memory_free);
MEMBER(lks_backend, memory_address);
MEMBER(lks_backend, staging_allocate);
MEMBER(lks_backend, staging_free);
MEMBER(lks_backend, stream_create);
MEMBER(lks_backend, stream_destroy);
MEMBER(lks_backend, upload);
MEMBER(lks_backend, download);
MEMBER(lks_backend, copy);
MEMBER(lks_backend, event_create);
MEMBER(lks_backend, event_destroy);
MEMBER(lks_backend, stream_record);
MEMBER(lks_backend, stream_wait);
MEMBER(lks_backend, event_query);

MEMBER(lks_option, struct_size);
MEMBER(lks_option, type);
MEMBER(lks_option, name);
MEMBER(lks_option, default_value);
MEMBER(lks_option, help);

MEMBER(lks_plugin, struct_size);
MEMBER(lks_plugin, abi_major);
MEMBER(lks_plugin, abi_minor);
MEMBER(lks_plugin, name);
MEMBER(lks_plugin, version);
MEMBER(lks_plugin, description);
MEMBER(lks_plugin, options);
MEMBER(lks_plugin, backend);
MEMBER(lks_plugin, extension);

MEMBER(lks_argument, buffer);
MEMBER(lks_argument, integer);
MEMBER(lks_argument, real);

MEMBER(lks_call, struct_size);
MEMBER(lks_call, type);
MEMBER(lks_call, arguments);
MEMBER(lks_call, data);

MEMBER(lks_operation, struct_size);
MEMBER(lks_operation, name);
MEMBER(lks_operation, signature);
MEMBER(lks_operation, types);
MEMBER(lks_operation, run);
MEMBER(lks_operation, data);

MEMBER(lks_operations, struct_size);
MEMBER(lks_operations, list);

MEMBER(lks_collective, struct_size);
MEMBER(lks_collective, kind);
MEMBER(lks_collective, type);
MEMBER(lks_collective, reduction);
MEMBER(lks_collective, root);
MEMBER(lks_collective, to);
MEMBER(lks_collective, from);
MEMBER(lks_collective, shards);
MEMBER(lks_collective, count);
MEMBER(lks_collective, receive_count);
MEMBER(lks_collective, inputs);
MEMBER(lks_collective, output);

MEMBER(lks_group, struct_size);
MEMBER(lks_group, rank);
MEMBER(lks_group, size);
MEMBER(lks_group, timeout_seconds);
MEMBER(lks_group, store);
MEMBER(lks_group, hosts);
MEMBER(lks_group, address);

MEMBER(lks_collectives, struct_size);
MEMBER(lks_collectives, kinds);
MEMBER(lks_collectives, communicator_create);
MEMBER(lks_collectives, communicator_destroy);
MEMBER(lks_collectives, communicator_abort);
MEMBER(lks_collectives, request_start);
MEMBER(lks_collectives, request_test);
MEMBER(lks_collectives, request_wait);
MEMBER(lks_collectives, request_destroy);
MEMBER(lks_collectives, communicator_check);

MEMBER(lks_foreign_memory, struct_size);
MEMBER(lks_foreign_memory, wrap);
MEMBER(lks_foreign_memory, unwrap);

MEMBER(lks_native, struct_size);
MEMBER(lks_native, api);
MEMBER(lks_native, address);
MEMBER(lks_native, run);
MEMBER(lks_native, stream_wrap);

MEMBER(lks_health_report, struct_size);
MEMBER(lks_health_report, state);
MEMBER(lks_health_report, uncorrected_errors);
MEMBER(lks_health_report, detail);

MEMBER(lks_health, struct_size);
MEMBER(lks_health, read);

CONSTANT(LKS_OK);
CONSTANT(LKS_INVALID_ARGUMENT);
CONSTANT(LKS_UNSUPPORTED);
CONSTANT(LKS_OUT_OF_MEMORY);
CONSTANT(LKS_NO_DEVICE);
CONSTANT(LKS_TIMEOUT);
CONSTANT(LKS_PEER_FAILED);
CONSTANT(LKS_ABORTED);
CONSTANT(LKS_FAILED);
CONSTANT(LKS_INVALID_SETTING);
CONSTANT(LKS_F32);
CONSTANT(LKS_F64);
CONSTANT(LKS_F16);
CONSTANT(LKS_BF16);
CONSTANT(LKS_I32);
CONSTANT(LKS_I64);
CONSTANT(LKS_U8);
CONSTANT(LKS_LOG_ERROR);
CONSTANT(LKS_LOG_WARNING);
CONSTANT(LKS_LOG_INFO);
CONSTANT(LKS_LOG_DEBUG);
CONSTANT(LKS_DEVICE_HOST_ADDRESSABLE);
CONSTANT(LKS_DEVICE_ASYNCHRONOUS);
CONSTANT(LKS_DEVICE_ACCELERATOR);
CONSTANT(LKS_STREAM_COMPUTE);
CONSTANT(LKS_STREAM_UPLOAD);
CONSTANT(LKS_STREAM_DOWNLOAD);
CONSTANT(LKS_STREAM_COMMUNICATION);
CONSTANT(LKS_OPTION_TEXT);
CONSTANT(LKS_OPTION_INTEGER);
CONSTANT(LKS_OPTION_REAL);
CONSTANT(LKS_OPTION_FLAG);
CONSTANT(LKS_BARRIER);
CONSTANT(LKS_BROADCAST);
CONSTANT(LKS_ALL_REDUCE);
CONSTANT(LKS_REDUCE);
CONSTANT(LKS_REDUCE_SCATTER);
CONSTANT(LKS_ALL_GATHER);
CONSTANT(LKS_ALL_TO_ALL);
CONSTANT(LKS_SEND);
CONSTANT(LKS_RECEIVE);
CONSTANT(LKS_SEND_RECEIVE);
CONSTANT(LKS_SHARD_SUM);
CONSTANT(LKS_SUM);
CONSTANT(LKS_PRODUCT);
CONSTANT(LKS_MIN);
CONSTANT(LKS_MAX);
CONSTANT(LKS_REQUEST_WAITING);
CONSTANT(LKS_REQUEST_MOVING);
CONSTANT(LKS_REQUEST_ENQUEUED);
CONSTANT(LKS_REQUEST_DONE);
CONSTANT(LKS_HEALTH_UNKNOWN);
CONSTANT(LKS_HEALTH_PRESENT);
CONSTANT(LKS_HEALTH_LOST);
// NOLINTEND(bugprone-sizeof-expression)
