eagerpipe_library(eagerpipe_models models
  SOURCES attention.cc config.cc embedding.cc head.cc hf_config.cc json_file.cc mlp.cc parameter_table.cc
          parameters.cc presets.cc residual_layer.cc rope_table.cc stage.cc work.cc
  PUBLIC eagerpipe_kernels nlohmann_json::nlohmann_json xxhash)
