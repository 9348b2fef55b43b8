// All that an Env owns. It lives until the last Runtime and the last allocation are gone.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include <lockstep/detail/backend.hpp>
#include <lockstep/detail/config.hpp>
#include <lockstep/events.hpp>
#include <lockstep/os/processors.hpp>
#include <lockstep/random.hpp>
#include <lockstep/settings.hpp>

#include "memory/internals.hpp"
#include "memory/memory_pool.hpp"
#include "plugins/device.hpp"
#include "scheduler/scheduler.hpp"
#include "trace/tracer.hpp"

namespace lockstep::detail {

// One of a list that only grows at its head, and so is read without a lock.
struct Attachment {
  AttachmentMaker maker;
  std::shared_ptr<const void> object;
  std::unique_ptr<const Attachment> next;
};

struct Core {
  Core(const Config& config, std::size_t window_bytes);

  Settings settings;
  const std::optional<int> chosen_threads;
  const os::ProcessorBudget processors = os::ProcessorBudget::of_this_process();
  std::atomic<Phase> phase{Phase::running};
  Seeding seeding;
  RandomStream random;
  Events events;

  ThreadPool pool;
  Device device;
  MemoryPool memory;
  const std::unique_ptr<Tracer> tracer;  // Null unless there is a trace.
  Scheduler scheduler;

  std::mutex attachment_mutex;
  std::unique_ptr<const Attachment> attachments;  // Guarded by attachment_mutex.
  std::atomic<const Attachment*> first_attachment{nullptr};
};

}  // namespace lockstep::detail
