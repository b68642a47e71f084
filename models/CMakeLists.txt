eagerpipe_library(eagerpipe_params models/params PUBLIC eagerpipe_kernels)
eagerpipe_library(eagerpipe_layers models/layers SOURCES *.cc experts/*.cc PUBLIC eagerpipe_params)
eagerpipe_library(eagerpipe_families models/families PUBLIC eagerpipe_layers)
