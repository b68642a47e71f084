# libeagerpipe holds the same objects as the program, and exports only what eagerpipe.h declares.
add_library(eagerpipe_shared SHARED schedules.cc trainer.cc)
add_library(eagerpipe::eagerpipe ALIAS eagerpipe_shared)
target_include_directories(eagerpipe_shared PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
eagerpipe_include_folder(eagerpipe_shared PRIVATE launch/library)
target_link_libraries(eagerpipe_shared PUBLIC MPI::MPI_CXX PRIVATE eagerpipe_launch)
target_compile_features(eagerpipe_shared INTERFACE cxx_std_17)

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(eagerpipe_shared PRIVATE -Wl,--version-script=${exports})
set_target_properties(eagerpipe_shared PROPERTIES
  OUTPUT_NAME eagerpipe EXPORT_NAME eagerpipe LINK_DEPENDS ${exports}
  PUBLIC_HEADER ${CMAKE_CURRENT_SOURCE_DIR}/include/eagerpipe.h
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
