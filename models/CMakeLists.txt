file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
eagerpipe_library(eagerpipe_models models
  SOURCES ${sources}
  PUBLIC eagerpipe_kernels nlohmann_json::nlohmann_json xxhash)
