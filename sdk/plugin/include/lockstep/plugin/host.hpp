// What the host lends to a plugin, as C++.
//
// Thread safety: each call is as safe as the entry of abi.h that it wraps.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <string>
#include <string_view>

#include <lockstep/plugin/abi.h>
#include <lockstep/plugin/error.hpp>

namespace lockstep::plugin {

class Host {
 public:
  explicit Host(const lks_host* host) : host_(host) {}

  void log(int level, const std::string& message) const {
    host_->log(host_->context, level, message.c_str());
  }

  [[nodiscard]] std::string_view option(const char* name) const {
    const char* value = host_->option(host_->context, name);
    if (value == nullptr) throw Error(LKS_FAILED, std::string("undeclared option ") + name);
    return value;
  }

  // For an option of the type LKS_OPTION_INTEGER, within bounds.
  [[nodiscard]] std::int64_t integer(const char* name, std::int64_t lowest,
                                     std::int64_t highest) const {
    const std::int64_t value = std::stoll(std::string(option(name)));
    if (value >= lowest && value <= highest) return value;
    throw Error(LKS_INVALID_SETTING, std::string("its option ")
                                         .append(name)
                                         .append(" is ")
                                         .append(std::to_string(value))
                                         .append(", but must be from ")
                                         .append(std::to_string(lowest))
                                         .append(" to ")
                                         .append(std::to_string(highest)));
  }

  // Calls body(index) for each index below count, and rethrows the lowest index's exception.
  template <class Body>
  void parallel_for(std::uint64_t count, const Body& body) const {
    if (count == 1) return body(std::uint64_t{0});
    struct Loop {
      const Body& body;
      std::uint64_t failed_at;  // Guarded by busy, like failure.
      std::exception_ptr failure{};
      std::atomic_flag busy{};
    } loop{body, count};
    const auto run = [](void* argument, std::uint64_t index) noexcept {
      auto& self = *static_cast<Loop*>(argument);
      try {
        self.body(index);
      } catch (...) {
        while (self.busy.test_and_set(std::memory_order_acquire)) continue;
        if (index < self.failed_at) {
          self.failed_at = index;
          self.failure = std::current_exception();
        }
        self.busy.clear(std::memory_order_release);
      }
    };
    host_->parallel_for(host_->context, count, run, &loop);
    if (loop.failure) std::rethrow_exception(loop.failure);
  }

 private:
  const lks_host* host_;
};

class Store {
 public:
  explicit Store(const lks_store* store) : store_(store) {}

  void put(const char* key, std::string_view value) const {
    ErrorSlot error;
    check(store_->put(store_->context, key, value.data(), value.size(), &error), error);
  }

  [[nodiscard]] std::string get(int rank, const char* key) const {
    ErrorSlot error;
    const void* value = nullptr;
    std::uint64_t size = 0;
    check(store_->get(store_->context, rank, key, &value, &size, &error), error);
    return {static_cast<const char*>(value), size};
  }

 private:
  static void check(lks_status status, const ErrorSlot& error) {
    if (status != LKS_OK) throw Error(status, error.text(), error.rank);
  }

  const lks_store* store_;
};

}  // namespace lockstep::plugin
