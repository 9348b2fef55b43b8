// Lends the host's memory to the cpu backend.
#pragma once

#include <cstddef>
#include <vector>

#include <lockstep/detail/backend.hpp>

namespace lockstep::detail {

class WrappedMemory {
 public:
  explicit WrappedMemory(const Runtime& cpu)
      : device_(device_of(cpu)),
        table_(tables_of(cpu).foreign_memory.value_or(lks_foreign_memory{})) {}
  WrappedMemory(const WrappedMemory&) = delete;
  WrappedMemory& operator=(const WrappedMemory&) = delete;
  ~WrappedMemory() {
    for (lks_memory* memory : lent_) table_.unwrap(device_, memory);
  }

  [[nodiscard]] lks_buffer wrap(void* address, std::size_t bytes) {
    lks_memory* memory = nullptr;
    if (bytes > 0) {
      call("", table_.wrap, device_, address, bytes, &memory);
      lent_.push_back(memory);
    }
    return {memory, 0};
  }

 private:
  lks_device* const device_;
  const lks_foreign_memory table_;
  std::vector<lks_memory*> lent_;
};

}  // namespace lockstep::detail
