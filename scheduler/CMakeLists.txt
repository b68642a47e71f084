eagerpipe_library(eagerpipe_scheduler scheduler
  SOURCES builtin_schedules.cc lowering.cc partitioner.cc plan.cc registry.cc schedule.cc simulator.cc slots.cc
  PUBLIC absl::statusor absl::strings absl::str_format)
