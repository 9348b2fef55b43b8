// Streams and events.
#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "device.hpp"
#include "graphs.hpp"

namespace lockstep::gpu {

class Event final : public plugin::Event {
 public:
  explicit Event(Device& device);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() override;

  [[nodiscard]] bool complete() override;

 private:
  friend class Stream;

  Device& device_;
  GPU(Event_t) handle_ = nullptr;
  std::vector<RangeCheck> checks_;  // Of the launches since the stream's previous event.
};

class Stream final : public plugin::Stream {
 public:
  static constexpr std::size_t kScratchBytes = std::size_t{4} << 20U;

  Stream(Device& device, int role);

  // One that the user owns.
  Stream(Device& device, NativeStream foreign) : device_(device), handle_(foreign) {}

  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() override;

  void upload(lks_buffer to, const void* from, std::uint64_t bytes) override;
  void download(void* to, lks_buffer from, std::uint64_t bytes) override;
  void copy(lks_buffer to, lks_buffer from, std::uint64_t bytes) override;
  void copy(void* to, const void* from, std::uint64_t bytes);
  void record(plugin::Event& event) override;
  void wait(plugin::Event& event) override;

  [[nodiscard]] const vendor::Context& context() const { return device_.context(); }
  [[nodiscard]] NativeStream handle() const { return handle_; }

  // Between the two calls, launches are held back, unless cuBLAS is in use.
  void launch(Launch launch);
  void capture_begin() noexcept { is_capturing_ = graphs_ != nullptr; }
  void capture_end();

  // Only a compute stream has these. The library is null unless an option has chosen it.
  [[nodiscard]] const vendor::Blas* blas() const { return blas_.get(); }
  [[nodiscard]] std::byte* scratch() const { return scratch_->data(); }

  // Where the next launch reports an index that is not below the bound.
  [[nodiscard]] OutOfRange* check_range(RangeCheck::Subject subject, std::int64_t bound);

  // Set while a library may still add work from a thread of its own. The function waits until it
  // no longer can, and runs before an event is recorded.
  void set_before_record(std::function<void()> function) { before_record_ = std::move(function); }

 private:
  void release() noexcept;

  Device& device_;
  NativeStream handle_ = nullptr;
  bool is_owned_ = false;
  std::unique_ptr<vendor::Blas> blas_;
  std::unique_ptr<Scratch> scratch_;
  std::unique_ptr<Graphs> graphs_;
  bool is_capturing_ = false;
  std::vector<Launch> captured_;
  std::vector<RangeCheck> checks_;
  std::function<void()> before_record_;
};

}  // namespace lockstep::gpu
