file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
eagerpipe_library(eagerpipe_scheduler scheduler
  SOURCES ${sources}
  PUBLIC absl::statusor absl::strings absl::str_format)
