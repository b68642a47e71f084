# Each folder may include those that it lists, and whatever they may. runtime/base comes before kernels/.
eagerpipe_library(eagerpipe_data runtime/data PUBLIC eagerpipe_layers)
eagerpipe_library(eagerpipe_engine runtime/engine PUBLIC eagerpipe_data eagerpipe_comm eagerpipe_scheduler)
eagerpipe_library(eagerpipe_checkpoint runtime/checkpoint PUBLIC eagerpipe_engine eagerpipe_families)
eagerpipe_library(eagerpipe_planner runtime/planner PUBLIC eagerpipe_engine)
eagerpipe_library(eagerpipe_profile runtime/profile PUBLIC eagerpipe_planner)
eagerpipe_library(eagerpipe_report runtime/report PUBLIC eagerpipe_profile PRIVATE absl::time event_file_headers)
eagerpipe_library(eagerpipe_monitor runtime/monitor PUBLIC eagerpipe_report)
eagerpipe_library(eagerpipe_train runtime/train PUBLIC eagerpipe_checkpoint eagerpipe_monitor)
target_compile_options(eagerpipe_train PRIVATE $<$<CONFIG:Release>:-O1>)  # none of it is hot

# All of the above.
add_library(eagerpipe_runtime INTERFACE)
target_link_libraries(eagerpipe_runtime INTERFACE eagerpipe_train)

# The report's page goes into the program as one string. Its scripts share a scope, in this order.
set(page_folder ${CMAKE_CURRENT_SOURCE_DIR}/report/page)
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
read_page_files(script elements.js diagnosis.js lanes.js timeline.js ranks.js charts.js experts.js compare.js main.js)
string(REPLACE "{{style}}" "${style}" page "${page}")
string(REPLACE "{{script}}" "${script}" page "${page}")
file(CONFIGURE OUTPUT generated/report_page.h @ONLY
  CONTENT "#pragma once\ninline constexpr const char* kReportPage = R\"page(@page@)page\";\n")
target_include_directories(eagerpipe_report SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
# Alone, so that a change to the page compiles one small file.
set_source_files_properties(report/report.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
