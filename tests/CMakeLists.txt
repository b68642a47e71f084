find_package(GTest REQUIRED)
eagerpipe_find_library(rapidcheck rapidcheck.h NAMES rapidcheck)

# Tests spend their time in the library, so they are compiled for speed of compilation.
add_compile_options($<$<CONFIG:Release>:-O0>)

eagerpipe_library(eagerpipe_test_support tests SOURCES support/*.cc EXCLUDE "main\\.cc" PUBLIC eagerpipe_runtime)
target_compile_options(eagerpipe_test_support PRIVATE $<$<CONFIG:Release>:-O1>)

add_library(eagerpipe_test_main OBJECT support/main.cc)
target_link_libraries(eagerpipe_test_main PUBLIC eagerpipe_test_support GTest::gtest GTest::gmock eagerpipe::rapidcheck)

# add_gtest(PROGRAM [ARGUMENT...]). Results go to a file too, for tests/check_skips.py.
function(add_gtest name)
  add_test(NAME ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    COMMAND ${name} --gtest_brief=1 --gtest_output=xml:${PROJECT_BINARY_DIR}/results/${name}.xml ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()

# tests/slow runs these.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS slow_gtests.txt)
file(STRINGS slow_gtests.txt slow_tests)
list(JOIN slow_tests : slow_tests)

# One program for each folder of tests.
foreach(folder IN ITEMS scheduler kernels runtime)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cc)
  add_library(${folder}_tests OBJECT ${sources})
  target_link_libraries(${folder}_tests PUBLIC eagerpipe_test_main)
  add_executable(${folder}_test)
  target_link_libraries(${folder}_test PRIVATE ${folder}_tests eagerpipe_test_main)
  add_gtest(${folder}_test --gtest_filter=-${slow_tests})
endforeach()

if(EAGERPIPE_HAS_CUDA)
  add_subdirectory(emulator)
endif()

# As a user's program: it sees the public header alone, and has its own glog.
add_executable(library_test library/library_test.cc)
target_link_libraries(library_test PRIVATE eagerpipe::eagerpipe eagerpipe::glog GTest::gtest GTest::gmock)
add_test(NAME library_test
  COMMAND ${PROJECT_SOURCE_DIR}/launch/ranks 2 $<TARGET_FILE:library_test> --gtest_brief=1)
set_tests_properties(library_test PROPERTIES TIMEOUT 300 ENVIRONMENT CUDA_VISIBLE_DEVICES=)
