// mpirun -np 4 custom_schedule --schedule waves --model tiny --mock-data
#include <eagerpipe.h>

#include <algorithm>
#include <iostream>

namespace ep = eagerpipe::api;

// Micro-batches go in waves of two for each rank: forwards, then input gradients, then weight gradients.
ep::Schedule Waves(const ep::ScheduleSize& size) {
  ep::Schedule jobs(size.ranks);
  for (int rank = 0; rank < size.ranks; ++rank) {
    for (int first = 0; first < size.micro_batches; first += 2 * size.ranks) {
      const int end = std::min(first + 2 * size.ranks, size.micro_batches);
      for (const ep::Pass pass : {ep::Pass::kForward, ep::Pass::kInputGrad, ep::Pass::kWeightGrad}) {
        for (int batch = first; batch < end; ++batch) jobs[rank].push_back({/*stage=*/rank, pass, batch});
      }
    }
  }
  return jobs;
}

int main(int argc, char** argv) {
  int threads = 0, code = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threads);
  try {
    ep::RegisterSchedule("waves", Waves);
    ep::Trainer trainer(MPI_COMM_WORLD, {argv + 1, argv + argc});
    while (trainer.running()) trainer.Step();
    trainer.Finish();
  } catch (const ep::Error& error) {
    std::cerr << error.what() << '\n';
    code = 1;
  }
  MPI_Finalize();
  return code;
}
