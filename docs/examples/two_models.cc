// mpirun -np 8 two_models 4 first.flags second.flags timeline.json
//
// The first four ranks train as first.flags says, while the others train as second.flags says. Each file has
// its own model and grid. The two runs' traces then go into one timeline.
#include <eagerpipe.h>

#include <cstdlib>
#include <iostream>

namespace ep = eagerpipe::api;

// Collective over the world.
std::string Broadcast(std::string text, int root) {
  int length = static_cast<int>(text.size());
  MPI_Bcast(&length, 1, MPI_INT, root, MPI_COMM_WORLD);
  text.resize(length);
  MPI_Bcast(text.data(), length, MPI_CHAR, root, MPI_COMM_WORLD);
  return text;
}

// Gives the folder of the run's records.
std::string Train(MPI_Comm pool, const std::string& flag_file) {
  ep::Trainer trainer(pool, {"--flagfile", flag_file});
  MPI_Barrier(MPI_COMM_WORLD);  // both are ready, so their steps start together
  while (trainer.running()) trainer.Step();
  trainer.Finish();

  int rank = 0;
  MPI_Comm_rank(pool, &rank);
  if (const auto& steps = trainer.records(); rank == 0 && !steps.empty())
    std::cout << flag_file << ": loss " << steps.front().loss << " to " << steps.back().loss << '\n';
  return trainer.output_dir();
}

int main(int argc, char** argv) {
  int threads = 0, rank = 0, ranks = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threads);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const long first_pool = argc == 5 ? std::strtol(argv[1], nullptr, 10) : 0;
  if (first_pool < 1 || first_pool >= ranks) {
    if (rank == 0) std::cerr << "usage: two_models N FIRST.flags SECOND.flags OUT.json, on over N ranks\n";
    MPI_Finalize();
    return EXIT_FAILURE;
  }

  const int which = rank < first_pool ? 0 : 1;
  MPI_Comm pool = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, which, rank, &pool);
  try {
    const std::string mine = Train(pool, argv[2 + which]);
    const std::string second = Broadcast(mine, static_cast<int>(first_pool));
    if (rank == 0) ep::MergeTraces({mine, second}, argv[4]);
  } catch (const ep::Error& error) {
    std::cerr << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);  // the other pool knows nothing of it
  }
  MPI_Comm_free(&pool);
  MPI_Finalize();
}
