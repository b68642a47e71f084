// Sources: runtime/checkpoint/manifest.cc runtime/checkpoint/safetensors.cc
// Sources: models/*/*.cc kernels/device/arena.cc runtime/base/json_file.cc runtime/base/mapped_file.cc
// Sources: runtime/base/text.cc runtime/base/files.cc
// Seeds: tests/checkpoint-v*/*/manifest.json tests/fuzz/seeds/manifest-*.json

#include <cstdlib>

#include "runtime/checkpoint/manifest.h"

// The input gets a right checksum, so that it reaches the parser. Whatever is accepted can be written again.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string text(reinterpret_cast<const char*>(data), size);
  eagerpipe::ParseManifest(text).IgnoreError();
  const auto manifest = eagerpipe::ParseManifest(eagerpipe::SealManifest(text.substr(text.find('\n') + 1)));
  if (!manifest.ok()) return 0;
  const std::string written = eagerpipe::ManifestText(*manifest);
  const auto again = eagerpipe::ParseManifest(written);
  if (!again.ok() || eagerpipe::ManifestText(*again) != written) std::abort();
  return 0;
}
