file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/main.cc$")
eagerpipe_library(eagerpipe_launch launch
  SOURCES ${sources}
  PUBLIC eagerpipe_runtime)
target_compile_options(eagerpipe_launch PRIVATE $<$<CONFIG:Release>:-O1>)  # none of it is hot

add_executable(eagerpipe main.cc)
target_link_libraries(eagerpipe PRIVATE eagerpipe_launch)
target_compile_definitions(eagerpipe_launch PRIVATE EAGERPIPE_VERSION="${PROJECT_VERSION}")
set_target_properties(eagerpipe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
