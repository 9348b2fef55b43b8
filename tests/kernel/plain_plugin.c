/* A working backend in C99, with one operation. Its TABLES_ macro makes it look older or newer than
 * the host. What lies beyond a table's size would crash a host that used it. */
/* NOLINTBEGIN(misc-unused-parameters,clang-analyzer-security.insecureAPI.*) */
#include <stdlib.h>
#include <string.h>

#include <lockstep/plugin/abi.h>
#include <lockstep/plugin/operations.h>

static char token; /* Stands for every device, stream and event. */

static char* at(lks_buffer buffer) { return (char*)buffer.memory + buffer.offset; }

static lks_status refuse(lks_error* error, lks_status code, const char* message) {
  strncpy(error->message, message, sizeof(error->message) - 1);
  error->message[sizeof(error->message) - 1] = '\0';
  return error->code = code;
}

static lks_status count(const lks_host* host, int32_t* devices, lks_error* error) {
  *devices = 1;
  return LKS_OK;
}

static lks_status describe(const lks_host* host, int32_t index, lks_device_info* info,
                           lks_error* error) {
  strncpy(info->name, host->option(host->context, "label"), sizeof(info->name) - 1);
  info->memory_bytes = info->largest_allocation = 1 << 30;
  info->alignment = 64;
#ifdef TABLES_longer
  info->flags = 1U << 30;
#endif
  return LKS_OK;
}

static lks_status open_device(const lks_host* host, int32_t index, lks_device** device,
                              lks_error* error) {
  *device = (lks_device*)&token;
  return LKS_OK;
}

static lks_status allocate_staging(lks_device* device, uint64_t bytes, void** address,
                                   lks_error* error) {
  return posix_memalign(address, 64, bytes) == 0 ? LKS_OK
                                                 : refuse(error, LKS_OUT_OF_MEMORY, "it is full");
}

static lks_status allocate(lks_device* device, uint64_t bytes, lks_memory** memory,
                           lks_error* error) {
  void* address = NULL;
  const lks_status status = allocate_staging(device, bytes, &address, error);
  *memory = address;
  return status;
}

static lks_status create_stream(lks_device* device, int32_t role, lks_stream** stream,
                                lks_error* error) {
  *stream = (lks_stream*)&token;
  return LKS_OK;
}

static lks_status upload(lks_stream* stream, lks_buffer to, const void* from, uint64_t bytes,
                         lks_error* error) {
  memcpy(at(to), from, bytes);
  return LKS_OK;
}

static lks_status download(lks_stream* stream, void* to, lks_buffer from, uint64_t bytes,
                           lks_error* error) {
  memcpy(to, at(from), bytes);
  return LKS_OK;
}

static lks_status copy(lks_stream* stream, lks_buffer to, lks_buffer from, uint64_t bytes,
                       lks_error* error) {
  return upload(stream, to, at(from), bytes, error);
}

static lks_status create_event(lks_device* device, lks_event** event, lks_error* error) {
  *event = (lks_event*)&token;
  return LKS_OK;
}

static lks_status query(lks_event* event, int32_t* complete, lks_error* error) {
  *complete = 1;
  return LKS_OK;
}

static void close_device(lks_device* device) {}
static void free_staging(lks_device* device, void* address) { free(address); }
static void free_memory(lks_device* device, lks_memory* memory) { free(memory); }
static void* address_of(lks_device* device, lks_memory* memory) { return NULL; }
static void destroy_stream(lks_stream* stream) {}
static void destroy_event(lks_event* event) {}
static lks_status at_once(lks_stream* stream, lks_event* event, lks_error* error) { return LKS_OK; }

static lks_status scale(lks_stream* stream, const lks_call* call, lks_error* error) {
  const lks_argument* given = call->arguments;
  if (call->data != NULL) return refuse(error, LKS_FAILED, "the host has read beyond the table");
  for (int64_t i = 0; i < given[2].integer; ++i)
    ((float*)at(given[0].buffer))[i] = ((float*)at(given[1].buffer))[i] * (float)given[3].real;
  return LKS_OK;
}

#ifdef TABLES_longer
enum { kGrowth = 24, kMinor = LKS_ABI_MINOR + 7 };
#else
enum { kGrowth = 0, kMinor = LKS_ABI_MINOR };
#endif

/* A table that is followed by bytes which are all ones. */
#define GROWN(Table, name, ...) \
  static const struct {         \
    Table table;                \
    int64_t later[3];           \
  } name = {{sizeof(Table) + kGrowth, __VA_ARGS__}, {-1, -1, -1}}

GROWN(lks_backend, kBackend, count, describe, open_device, close_device, allocate, free_memory,
      address_of, allocate_staging, free_staging, create_stream, destroy_stream, upload, download,
      copy, create_event, destroy_event, at_once, at_once, query);
GROWN(lks_option, kLabel, LKS_OPTION_TEXT, "label", "a device in C", "The device's name");
static const lks_option* const kOptions[] = {&kLabel.table, NULL};

#if defined(TABLES_shorter)
static const struct {
  lks_operation table;
} kScale = {{offsetof(lks_operation, data), LKS_OP_SCALE, LKS_BIT(LKS_F32), scale, &token}};
static const lks_operation* const kList[] = {&kScale.table, NULL};
#elif defined(TABLES_longer)
GROWN(lks_operation, kScale, LKS_OP_SCALE, LKS_BIT(LKS_F32) | LKS_BIT(40), scale, NULL);
GROWN(lks_operation, kLater, "lks.later", "write y, read x, int count, real factor",
      LKS_BIT(LKS_F32), scale, NULL);
static const lks_operation* const kList[] = {&kLater.table, &kScale.table, NULL};
#else
GROWN(lks_operation, kScale, LKS_OP_SCALE, LKS_BIT(LKS_F32), scale, NULL);
static const lks_operation* const kList[] = {&kScale.table, NULL};
#endif
GROWN(lks_operations, kOperations, kList);

static const void* extension(const char* name) {
#ifdef TABLES_shortest
  abort();
#endif
  return strcmp(name, LKS_EXTENSION_OPERATIONS) == 0 ? &kOperations : NULL;
}

const lks_plugin* lks_plugin_entry(void) {
#ifdef TABLES_shortest
  static const struct {
    lks_plugin table;
  } kPlugin = {{offsetof(lks_plugin, extension), LKS_ABI_MAJOR, 0, LOCKSTEP_PLUGIN_NAME, "1",
                "In C", kOptions, &kBackend.table, extension}};
#else
  GROWN(lks_plugin, kPlugin, LKS_ABI_MAJOR, kMinor, LOCKSTEP_PLUGIN_NAME, "1", "In C", kOptions,
        &kBackend.table, extension);
#endif
  return &kPlugin.table;
}
/* NOLINTEND(misc-unused-parameters,clang-analyzer-security.insecureAPI.*) */
