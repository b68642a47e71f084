# launch/setup puts what the system lacks under .deps.
set(local_prefix ${PROJECT_SOURCE_DIR}/.deps)
list(APPEND CMAKE_PREFIX_PATH ${local_prefix} ${local_prefix}/root/usr)

find_package(MPI REQUIRED COMPONENTS CXX)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
# A project that includes this one may have built its own.
if(NOT TARGET absl::statusor)
  find_package(absl REQUIRED)
endif()
if(NOT TARGET nlohmann_json::nlohmann_json)
  find_package(nlohmann_json 3.10 REQUIRED)
endif()

# Defines the imported target eagerpipe::NAME from a header and a library, for packages whose own CMake files
# are missing or cannot be moved.
function(eagerpipe_find_library name header)
  cmake_parse_arguments(ARG "" "" "NAMES;HINTS;SUFFIXES" ${ARGN})
  set(found EAGERPIPE_${name})
  find_path(${found}_INCLUDE_DIR ${header} HINTS ${ARG_HINTS} PATH_SUFFIXES ${ARG_SUFFIXES} REQUIRED)
  find_library(${found}_LIBRARY NAMES ${ARG_NAMES} HINTS ${ARG_HINTS} PATH_SUFFIXES ${ARG_SUFFIXES} REQUIRED)
  add_library(eagerpipe::${name} UNKNOWN IMPORTED)
  set_target_properties(eagerpipe::${name} PROPERTIES
    IMPORTED_LOCATION ${${found}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${${found}_INCLUDE_DIR})
endfunction()

eagerpipe_find_library(openblas cblas.h NAMES openblas SUFFIXES openblas openblas-pthread)
eagerpipe_find_library(xxhash xxhash.h NAMES xxhash)
eagerpipe_find_library(glog glog/logging.h NAMES glog)
target_compile_definitions(eagerpipe::glog INTERFACE GLOG_USE_GLOG_EXPORT)

# Headers alone.
find_path(EAGERPIPE_boost_crc_INCLUDE_DIR boost/crc.hpp REQUIRED)
add_library(eagerpipe::event_file_headers INTERFACE IMPORTED)
target_include_directories(eagerpipe::event_file_headers INTERFACE ${EAGERPIPE_boost_crc_INCLUDE_DIR})
