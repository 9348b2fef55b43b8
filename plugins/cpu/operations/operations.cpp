#include "operations/operations.hpp"

#include <vector>

namespace lockstep::cpu {
namespace {

using Versions = std::array<decltype(lks_operation::run), kIsaCount>;

std::vector<lks_operation> all_for(Isa isa) {
  std::vector<lks_operation> all;
  for (const auto list :
       {elementwise_operations, loss_operations, matmul_operations, movement_operations,
        optimizer_operations, random_operations, reduction_operations}) {
    const OperationList part = list(isa);
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

lks_status run_chosen(lks_stream* stream, const lks_call* call, lks_error* error) {
  const auto isa = static_cast<std::size_t>(plugin::object<Stream>(stream).isa());
  return (*static_cast<const Versions*>(call->data))[isa](stream, call, error);
}

struct Table {
  Table() {
    for (const Isa isa : {Isa::portable, Isa::avx2, Isa::avx512}) {
      if (!is_usable(isa)) continue;
      for (std::size_t i = 0; const lks_operation& entry : all_for(isa))
        versions[i++].at(static_cast<std::size_t>(isa)) = entry.run;
    }
    for (std::size_t i = 0; lks_operation & entry : entries) {
      entry.run = run_chosen;
      entry.data = &versions[i++];
    }
  }

  std::vector<lks_operation> entries = all_for(Isa::portable);
  std::vector<Versions> versions{entries.size()};
  const lks_operations table = plugin::table_of({entries});
};

}  // namespace

const lks_operations& operations() {
  static const auto* const kTable = new Table;  // An exit handler may still compute.
  return kTable->table;
}

}  // namespace lockstep::cpu
