#include "absl/strings/str_join.h"
#include "launch/flags/flag_table.h"
#include "runtime/planner/device_model.h"
#include "scheduler/registry.h"

namespace eagerpipe {

std::vector<Flag> PipelineFlags() {
  return {
      {"schedule", &Settings::schedule,
       absl::StrJoin(ScheduleNames(), ", ") +
           ", auto, or a .csv file (default: eager1f1b, or 1f1b where memory makes it faster). bench "
           "takes a list (default: all)"},
      {"send-recv-overlap", &Settings::send_recv_overlap,
       "Order transfers by events; false is the stream-sync baseline (default: true; bench runs both)"},
      {"layer-split", &Settings::layer_split,
       "Blocks on each stage, in halves, as in 5,5,4.5,1.5 (default: the fastest that fits)"},
      {"stages-per-rank", &Settings::stages_per_rank,
       "For interleaved (default: 2) and auto (default: 1 or 2)", 1, 64},
      {"sequence-slices", &Settings::sequence_slices,
       "Cut each sample into this many slices, which follow each other through the pipeline (default: 1; "
       "auto chooses)",
       1, kMaxSlices},
      {"memory-limit-gib", &Settings::memory_limit_gib,
       "The most that one rank's arena may take (default: what is free)", 1e-6, 1e6},
  };
}

std::vector<Flag> ScaleFlags() {
  return {
      {"data-parallel-size", &Settings::data_parallel_size,
       "Copies of the pipeline, each on its own samples, with a distributed optimizer (ZeRO-1) (default: 1)",
       1, kMaxGridRanks},
      {"tensor-parallel-size", &Settings::tensor_parallel_size,
       "Ranks that split each layer's matmuls, with sequence parallelism (default: 1)", 1, 1024},
  };
}

std::vector<Flag> DeviceFlags() {
  return {
      Choice({"device", &Settings::device, "auto takes the CPU only where there is no NVIDIA GPU"},
             {"auto", "cuda", "cpu"}),
      Choice({"precision", &Settings::precision,
              "Of weights and activations (default: bf16 on a GPU, fp32 on the CPU)"},
             {"fp32", "bf16", "fp8"}),
      Choice({"link", &Settings::link, "What carries transfers (default: nccl on GPUs, mpi on the CPU)"},
             {"nccl", "mpi", "copy"}),
      {"link-delay-ms", &Settings::link_delay_ms,
       "Hold back each message of --link mpi, to study a slow link", 0, 1e4},
      {"share-gpu", &Settings::share_gpu, "Allow several ranks on one GPU"},
      {"recompute", &Settings::recompute,
       "Keep only each layer's input, and run it again in the backward pass"},
      {"keep-attention", &Settings::keep_attention,
       "With --recompute or auto: keep attention's output, and run only the cheap parts again"},
      {"deterministic", &Settings::deterministic,
       "Give the same bits under every schedule, split and number of ranks, at one --sequence-slices"},
      {"allow-slow-attention", &Settings::allow_slow_attention,
       "Go on with the plain kernel where cuDNN has no attention for a run of 1,024 tokens or more"},
      {"seed", &Settings::seed, "For random weights, shuffling and random tokens", 0, 9e18},
      {"timeout-s", &Settings::timeout_s, "End the run when a rank makes no progress for this long", 0.01,
       1e7},
  };
}

std::vector<Flag> PlanFlags() {
  return {
      Only(kPlan, {"ranks", &Settings::ranks, "How many ranks the run has in all", 1, kMaxGridRanks}),
      Only(kPlan, Choice({"gpu", &Settings::gpu, "The GPU to predict for"}, GpuNames())),
      Only(kPlan,
           {"gpus-per-host", &Settings::gpus_per_host, "Beyond this, transfers cross a 200 Gb/s network", 1}),
      Only(kPlan,
           {"costs", &Settings::costs, "F,I,W,LATENCY: use these times for every stage, and no model"}),
      Only(kPlan, {"costs-from", &Settings::costs_from,
                   "A costs.json, or the folder of the run that saved it: use its measured times"}),
      Only(kPlan, {"svg", &Settings::svg, "Draw the timeline into this file"}),
      Only(kPlan, {"csv", &Settings::csv, "Write the schedule into this file, in PyTorch's format"}),
  };
}

}  // namespace eagerpipe
