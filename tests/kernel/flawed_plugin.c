/* A plugin that cannot start, for the reason that its FLAW_ macro names. It also shows that the
 * C headers are C99. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <lockstep/plugin/abi.h>
#include <lockstep/plugin/operations.h>
#include <lockstep/plugin/philox.h>

#ifndef FLAW_entryless
static lks_status count(const lks_host* host, int32_t* devices, lks_error* error) {
  static const char kCause[] = "the driver is missing";
  (void)host;
  *devices = 0;
  memcpy(error->message, kCause, sizeof(kCause));
  return error->code = LKS_NO_DEVICE;
}

const lks_plugin* lks_plugin_entry(void) {
  static lks_backend backend;
  static lks_plugin plugin = {sizeof(lks_plugin), LKS_ABI_MAJOR, 0, "flawed", "1", "", NULL,
                              &backend,           NULL};
  memset(&backend, 0xFF, sizeof(backend)); /* Entries that are not null, and never called. */
  backend.struct_size = sizeof(backend);
  backend.device_count = count;
#ifdef FLAW_crashing
  fputs("last words", stderr);
  abort();
#endif
#ifdef FLAW_hanging
  for (;;) pause();
#endif
#ifdef FLAW_future
  plugin.abi_major = LKS_ABI_MAJOR + 1;
#endif
#ifdef FLAW_incomplete
  backend.struct_size = offsetof(lks_backend, event_query);
#endif
  return &plugin;
}
#endif
