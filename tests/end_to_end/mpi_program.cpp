// An MPI program whose odd and even ranks each become a job, in reverse order.
#include <mpi.h>

#include <cstdio>

#include <lockstep/lockstep.hpp>

int main() {
  MPI_Init(nullptr, nullptr);
  int own = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &own);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, own % 2, -own, &half);
  lockstep::Peers peers{0, 0, [&](const void* mine, void* all, std::size_t bytes) {
                          const int count = static_cast<int>(bytes);
                          MPI_Allgather(mine, count, MPI_BYTE, all, count, MPI_BYTE, half);
                        }};
  MPI_Comm_rank(half, &peers.rank);
  MPI_Comm_size(half, &peers.size);

  lockstep::Env env;
  const lockstep::Communicator world = lockstep::join(env, peers).group({0, 1});
  const lockstep::Tensor x = lockstep::tensor(env, std::vector{static_cast<float>(own)}, {1});
  world.all_reduce(x);
  std::printf("%d is %d: %g\n", own, world.rank(), x.item());
  env.close();
  MPI_Finalize();
}
