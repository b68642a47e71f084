# launch/setup puts what the system lacks under .deps.
list(APPEND CMAKE_PREFIX_PATH ${PROJECT_SOURCE_DIR}/.deps ${PROJECT_SOURCE_DIR}/.deps/root/usr)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_package(absl REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)

# Defines the imported target `name` from a header and a library, for packages whose own CMake files are
# missing or cannot be moved.
function(eagerpipe_find_library name header)
  cmake_parse_arguments(ARG "" "" "NAMES;HINTS;SUFFIXES" ${ARGN})
  find_path(${name}_INCLUDE_DIR ${header} HINTS ${ARG_HINTS} PATH_SUFFIXES ${ARG_SUFFIXES} REQUIRED)
  find_library(${name}_LIBRARY NAMES ${ARG_NAMES} HINTS ${ARG_HINTS} PATH_SUFFIXES ${ARG_SUFFIXES} REQUIRED)
  add_library(${name} UNKNOWN IMPORTED)
  set_target_properties(${name} PROPERTIES
    IMPORTED_LOCATION ${${name}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR})
endfunction()

eagerpipe_find_library(openblas cblas.h NAMES openblas SUFFIXES openblas openblas-pthread)
eagerpipe_find_library(xxhash xxhash.h NAMES xxhash)
eagerpipe_find_library(glog glog/logging.h NAMES glog)
target_compile_definitions(glog INTERFACE GLOG_USE_GLOG_EXPORT)

# Headers alone.
find_path(protozero_INCLUDE_DIR protozero/pbf_writer.hpp REQUIRED)
find_path(boost_crc_INCLUDE_DIR boost/crc.hpp REQUIRED)
add_library(event_file_headers INTERFACE IMPORTED)
target_include_directories(event_file_headers INTERFACE ${protozero_INCLUDE_DIR} ${boost_crc_INCLUDE_DIR})
