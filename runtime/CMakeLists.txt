file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
eagerpipe_library(eagerpipe_runtime runtime
  SOURCES ${sources}
  PUBLIC eagerpipe_scheduler eagerpipe_models eagerpipe_comm
  PRIVATE absl::cleanup absl::time event_file_headers)
