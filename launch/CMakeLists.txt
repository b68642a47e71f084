eagerpipe_library(eagerpipe_launch launch
  SOURCES bench_command.cc console.cc describe.cc flag_parser.cc flag_table.cc flag_value.cc help.cc
          plan_command.cc resolve.cc run.cc train_command.cc world.cc
  PUBLIC eagerpipe_runtime)
target_compile_options(eagerpipe_launch PRIVATE $<$<CONFIG:Release>:-O1>)  # none of it is hot

add_executable(eagerpipe main.cc)
target_link_libraries(eagerpipe PRIVATE eagerpipe_launch)
target_compile_definitions(eagerpipe PRIVATE EAGERPIPE_VERSION="${PROJECT_VERSION}")
set_target_properties(eagerpipe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
