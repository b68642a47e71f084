# All that a build for the CPU needs, for machines without apt or root. See docs/clusters.md.
name: eagerpipe
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cxx-compiler
  - cmake>=3.22
  - ninja
  - openmpi # leave it out to use the site's MPI
  - openblas
  - libabseil
  - glog
  - nlohmann_json
  - xxhash
  - libboost-headers
  - python=3.12 # for launch/tokenize
