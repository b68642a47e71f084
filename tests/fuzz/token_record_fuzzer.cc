// Sources: runtime/data/token_record.cc runtime/base/json_file.cc
// Seeds: tests/fuzz/seeds/token_record.json
#include <cstdlib>

#include "runtime/data/token_record.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto record = eagerpipe::ParseTokenRecord({reinterpret_cast<const char*>(data), size});
  if (record.ok() && (record->tokens < 0 || record->documents < 0 || record->vocabulary_size < 0))
    std::abort();
  return 0;
}
