file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
eagerpipe_library(eagerpipe_runtime runtime
  SOURCES ${sources}
  PUBLIC eagerpipe_scheduler eagerpipe_models eagerpipe_comm
  PRIVATE absl::cleanup absl::time event_file_headers)

# The report's page goes into the program as one string. Its scripts share a scope, in this order.
set(page_folder ${CMAKE_CURRENT_SOURCE_DIR}/profile/page)
function(read_page_files variable)
  set(text "")
  foreach(name IN LISTS ARGN)
    file(READ ${page_folder}/${name} part)
    string(APPEND text "${part}")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_folder}/${name})
  endforeach()
  set(${variable} "${text}" PARENT_SCOPE)
endfunction()
read_page_files(page report.html)
read_page_files(style report.css)
read_page_files(script elements.js diagnosis.js lanes.js timeline.js ranks.js charts.js compare.js main.js)
string(REPLACE "{{style}}" "${style}" page "${page}")
string(REPLACE "{{script}}" "${script}" page "${page}")
file(CONFIGURE OUTPUT generated/report_page.h @ONLY
  CONTENT "#pragma once\ninline constexpr const char* kReportPage = R\"page(@page@)page\";\n")
target_include_directories(eagerpipe_runtime SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
# Alone, so that a change to the page compiles one small file.
set_source_files_properties(profile/report.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
