# A leaf, which every other folder may use.
eagerpipe_library(eagerpipe_base runtime/base
  PUBLIC absl::cleanup absl::statusor absl::strings absl::str_format nlohmann_json::nlohmann_json xxhash)
