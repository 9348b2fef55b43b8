#include "operations/onednn.hpp"

#include <dlfcn.h>
#include <dnnl.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <span>
#include <string_view>

#include <lockstep/plugin/error.hpp>

namespace lockstep::cpu {
namespace {

// oneDNN aborts if it cannot map memory for its kernels.
void check_room() {
  constexpr std::size_t kRoom = std::size_t{128} << 20U;
  void* room = mmap(nullptr, kRoom, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) {
    throw plugin::Error(
        LKS_OUT_OF_MEMORY,
        "out of host memory: the first matrix product needs 128 MiB of address space");
  }
  munmap(room, kRoom);
}

int forget_destructor(void (* /*destructor*/)(void*), void* /*object*/, void* /*library*/) {
  return 0;
}

// oneDNN keeps its kernels in static objects, each made when some shape first needs it. exit()
// would unmap them under a worker that is running one, and before the program's own destructors,
// which may still compute. No handler of ours could be registered late enough to come first. So
// oneDNN's own import of __cxa_atexit is pointed at a function that registers nothing.
// NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as numbers.
void keep_kernels_at_exit() {
  Dl_info info{};
  link_map* library = nullptr;
  if (dladdr1(reinterpret_cast<void*>(&dnnl_sgemm), &info, reinterpret_cast<void**>(&library),
              RTLD_DL_LINKMAP) == 0)
    return;
  const auto entry = [&](ElfW(Sxword) tag) -> ElfW(Addr) {
    for (const ElfW(Dyn)* next = library->l_ld; next->d_tag != DT_NULL; ++next) {
      if (next->d_tag == tag) return next->d_un.d_ptr;
    }
    return 0;
  };
  if (entry(DT_PLTREL) != DT_RELA || entry(DT_JMPREL) < library->l_addr) return;

  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(entry(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(entry(DT_STRTAB));
  if (symbols == nullptr || names == nullptr) return;
  const std::span imports(reinterpret_cast<const ElfW(Rela)*>(entry(DT_JMPREL)),
                          entry(DT_PLTRELSZ) / sizeof(ElfW(Rela)));
  for (const ElfW(Rela) & import : imports) {
    if (std::string_view(names + symbols[ELF64_R_SYM(import.r_info)].st_name) != "__cxa_atexit")
      continue;
    const std::uintptr_t slot = library->l_addr + import.r_offset;
    const auto page = static_cast<std::uintptr_t>(getpagesize());
    if (mprotect(reinterpret_cast<void*>(slot / page * page), page, PROT_READ | PROT_WRITE) != 0)
      return;
    *reinterpret_cast<decltype(&forget_destructor)*>(slot) = forget_destructor;
  }
}
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace

void prepare_onednn() {
  [[maybe_unused]] static const bool kPrepared = [] {
    check_room();
    keep_kernels_at_exit();
    return true;
  }();
}

}  // namespace lockstep::cpu
