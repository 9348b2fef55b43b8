// A backend with little but the required parts, that behaves as a GPU does: each stream is a thread
// that gets to its work late, and the host cannot address the memory. Its options inject faults.
#include <unistd.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include <lockstep/plugin/backend.hpp>
#include <lockstep/plugin/operation.hpp>
#include <lockstep/plugin/types.hpp>

namespace {

namespace plugin = lockstep::plugin;

using Memory = std::vector<std::byte>;

std::byte* address_of(lks_buffer buffer) {
  return reinterpret_cast<Memory*>(buffer.memory)->data() + buffer.offset;
}

// One recording of an event.
struct Mark {
  std::atomic<bool> reached{false};
  std::optional<plugin::Error> failure;  // Set before `reached`.
};

struct Event : plugin::Event {
  bool complete() override {
    if (!mark->reached) return false;
    if (mark->failure) throw plugin::Error(*mark->failure);
    return true;
  }

  std::shared_ptr<Mark> mark;
};

class Stream : public plugin::Stream {
 public:
  Stream(const plugin::Host& host, int role)
      : host_(host),
        fault_(host.option("fault")),
        faulty_copy_(std::stoi(std::string(host.option("faulty_copy")))),
        delays_(role) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  ~Stream() override {
    enqueue(nullptr);
    thread_.join();
  }

  [[nodiscard]] const plugin::Host& host() const { return host_; }

  void upload(lks_buffer to, const void* from, std::uint64_t bytes) override {
    enqueue([=] { std::memcpy(address_of(to), from, bytes); });
  }

  void download(void* to, lks_buffer from, std::uint64_t bytes) override {
    enqueue([=] { std::memcpy(to, address_of(from), bytes); });
  }

  void copy(lks_buffer to, lks_buffer from, std::uint64_t bytes) override {
    if (++copies_ != faulty_copy_)
      return enqueue([=] { std::memcpy(address_of(to), address_of(from), bytes); });
    if (fault_ == "refuse") throw plugin::Error(LKS_FAILED, "the copy was refused");
    enqueue([this] {
      while (fault_ == "hang") pause();
      failure_ = fault_ == "lose" ? plugin::Error::lost_device("the device fell off the bus")
                                  : plugin::Error(LKS_FAILED, "the copy went wrong");
    });
  }

  void record(plugin::Event& event) override {
    auto& mark = static_cast<Event&>(event).mark;
    if (mark && !mark->reached)
      throw plugin::Error(LKS_FAILED, "a pending event was recorded again");
    mark = std::make_shared<Mark>();
    enqueue([this, mark] {
      mark->failure = std::exchange(failure_, std::nullopt);
      mark->reached = true;
      mark->reached.notify_all();
    });
  }

  void wait(plugin::Event& event) override {
    if (std::getenv("DEFERRED_WAITS_LATE") != nullptr)  // A fault for `lockstep check` to find.
      return enqueue(
          [&event] { std::shared_ptr(static_cast<Event&>(event).mark)->reached.wait(false); });
    enqueue([mark = static_cast<Event&>(event).mark] { mark->reached.wait(false); });
  }

 private:
  void enqueue(std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(work));
    filled_.notify_one();
  }

  void serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      filled_.wait(lock, [this] { return !queue_.empty(); });
      const auto work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      if (!work) return;
      if (delays_() % 32 == 0) std::this_thread::sleep_for(std::chrono::microseconds(20));
      work();
    }
  }

  const plugin::Host host_;
  const std::string fault_;
  const int faulty_copy_;
  int copies_ = 0;
  std::minstd_rand delays_;  // Belongs to the thread, like failure_.
  std::optional<plugin::Error> failure_;
  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<std::function<void()>> queue_;  // Guarded by mutex_.
  std::thread thread_{[this] { serve(); }};
};

class Device : public plugin::Device {
 public:
  static int count(const plugin::Host& /*host*/) { return 2; }

  static void describe(const plugin::Host& host, int index, lks_device_info& info) {
    info.flags = LKS_DEVICE_ASYNCHRONOUS | LKS_DEVICE_ACCELERATOR;
    plugin::copy_text(info.name, "deferred device");
    info.uuid[0] = static_cast<std::uint8_t>(index);
    info.memory_bytes = info.largest_allocation = capacity(host);
    info.alignment = 16;
  }

  Device(const plugin::Host& host, int /*index*/) : host_(host) {}

  lks_memory* allocate(std::uint64_t bytes) override {
    if (used_.fetch_add(bytes) + bytes <= capacity(host_))
      return reinterpret_cast<lks_memory*>(new Memory(bytes, std::byte{0xA5}));
    used_ -= bytes;
    throw plugin::Error(LKS_OUT_OF_MEMORY, "the device is full");
  }

  void free(lks_memory* memory) noexcept override {
    const std::unique_ptr<Memory> owned(reinterpret_cast<Memory*>(memory));
    used_ -= owned->size();
  }

  std::unique_ptr<plugin::Stream> create_stream(int role) override {
    return std::make_unique<Stream>(host_, role);
  }
  std::unique_ptr<plugin::Event> create_event() override { return std::make_unique<Event>(); }

 private:
  static std::uint64_t capacity(const plugin::Host& host) {
    return std::stoull(std::string(host.option("memory")));
  }

  plugin::Host host_;
  std::atomic<std::uint64_t> used_{0};
};

// Succeeds only if `count` threads of the host's pool are inside one loop at once.
void meet(Stream& stream, lks_type /*type*/, lks_buffer /*y*/, std::int64_t count) {
  std::atomic<std::int64_t> present{0};
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  stream.host().parallel_for(count, [&](std::uint64_t) {
    for (++present; present < count; std::this_thread::yield()) {
      if (std::chrono::steady_clock::now() > deadline) throw plugin::Error(LKS_TIMEOUT, "alone");
    }
  });
}

constexpr std::array kOwn{
    plugin::operation<meet>("deferred.meet", "write y, int count", plugin::kAllTypes)};

const void* extension(const char* name) {
  static const lks_operations kOperations = plugin::table_of({kOwn});
  return std::string_view(name) == LKS_EXTENSION_OPERATIONS ? &kOperations : nullptr;
}

constexpr lks_option kMemory{sizeof(lks_option), LKS_OPTION_INTEGER, "memory", "1073741824",
                             "Bytes"};
constexpr lks_option kFaultyCopy{sizeof(lks_option), LKS_OPTION_INTEGER, "faulty_copy", "0",
                                 "Which copy fails, from 1"};
constexpr lks_option kFault{sizeof(lks_option), LKS_OPTION_TEXT, "fault", "fail",
                            "refuse, fail, lose or hang"};
constexpr std::array<const lks_option*, 4> kOptions{&kMemory, &kFaultyCopy, &kFault, nullptr};

constexpr lks_plugin kPlugin{sizeof(lks_plugin),
                             LKS_ABI_MAJOR,
                             LKS_ABI_MINOR,
                             "deferred",
                             "1",
                             "An asynchronous device for tests",
                             kOptions.data(),
                             &plugin::kBackend<Device>,
                             extension};

}  // namespace

const lks_plugin* lks_plugin_entry() { return &kPlugin; }
