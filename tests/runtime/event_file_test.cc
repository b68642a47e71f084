#include "runtime/report/event_file.h"

#include "absl/strings/escaping.h"
#include "tests/support/checks.h"

namespace eagerpipe {
namespace {

// Encoded apart from this code, with checksums from TensorBoard's own function.
TEST(EventFile, RecordsHaveTheBytesThatTensorBoardExpects) {
  EXPECT_EQ(absl::BytesToHexString(VersionRecord(1.0)),
            "1800000000000000a37f4b2209000000000000f03f1a0d627261696e2e4576656e743a3286bf577a");
  EXPECT_EQ(absl::BytesToHexString(ScalarRecord(1.0, "loss", 7, 2.5)),
            "1a00000000000000129bd82d09000000000000f03f10072a0d0a0b0a046c6f7373150000204087ccc43d");
}

TEST(EventFile, NamesAFolderThatCannotBeMade) {
  EXPECT_THAT(ErrorOf(EventFile::Create("README.md/events", 1)), testing::HasSubstr("README.md/events"));
}

}  // namespace
}  // namespace eagerpipe
