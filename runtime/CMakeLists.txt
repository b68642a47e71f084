eagerpipe_library(eagerpipe_runtime runtime
  SOURCES cluster.cc device_model.cc executor.cc host_copy.cc layer_split.cc layout.cc learning_rate.cc
          optimizer.cc pipeline.cc rank_state.cc run_spec.cc stage_memory.cc trainer.cc
          checkpoint/hf_import.cc checkpoint/safetensors.cc
          data/batch.cc data/dataset.cc data/mapped_file.cc data/megatron_index.cc data/token_file.cc
          profile/breakdown.cc profile/output_folder.cc
  PUBLIC eagerpipe_scheduler eagerpipe_models eagerpipe_comm
  PRIVATE absl::cleanup absl::time)
