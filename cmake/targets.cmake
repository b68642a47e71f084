# Most of a file's compile time goes on library headers, so a folder's files compile together by default.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
if(NOT DEFINED CACHE{CMAKE_UNITY_BUILD_BATCH_SIZE})
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)
endif()

# The program and the shared library link the same objects. Hidden symbols are inlined and called directly.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
add_link_options(LINKER:--build-id)  # ranks compare it at start-up

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>")
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>)  # g++ 12 misreads std::string's operator+
if(EAGERPIPE_SANITIZER)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${EAGERPIPE_SANITIZER};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${EAGERPIPE_SANITIZER})
endif()

# Puts FOLDER, and nothing else of the repository, on the target's include path, through a link in the build tree.
# So a file cannot include a folder that its target does not depend on.
function(eagerpipe_include_folder name scope folder)
  set(include_root ${PROJECT_BINARY_DIR}/include/${name})
  cmake_path(GET folder PARENT_PATH parent)
  file(MAKE_DIRECTORY ${include_root}/${parent})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${include_root}/${folder} SYMBOLIC)
  target_include_directories(${name} ${scope} ${include_root})
endfunction()

# eagerpipe_library(NAME FOLDER [SOURCES GLOB...] [EXCLUDE REGEX] [PUBLIC ...] [PRIVATE ...])
# Its sources are FOLDER's *.cc, or SOURCES, less those that match EXCLUDE; both are relative to FOLDER. A library
# that cmake/dependencies.cmake found needs no eagerpipe:: here.
function(eagerpipe_library name folder)
  cmake_parse_arguments(ARG "" "EXCLUDE" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  if(NOT ARG_SOURCES)
    set(ARG_SOURCES *.cc)
  endif()
  set(root ${PROJECT_SOURCE_DIR}/${folder})
  list(TRANSFORM ARG_SOURCES PREPEND ${root}/)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${root} ${ARG_SOURCES})
  if(ARG_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX ${ARG_EXCLUDE})
  endif()
  list(TRANSFORM sources PREPEND ${root}/)
  add_library(${name} STATIC ${sources})
  eagerpipe_include_folder(${name} PUBLIC ${folder})
  foreach(scope IN ITEMS PUBLIC PRIVATE)
    foreach(library IN LISTS ARG_${scope})
      if(TARGET eagerpipe::${library})
        set(library eagerpipe::${library})
      endif()
      target_link_libraries(${name} ${scope} ${library})
    endforeach()
  endforeach()
endfunction()
