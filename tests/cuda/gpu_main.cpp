// Runs the tests on real GPUs. With none, most are skipped, and the exit status says so.
#include "tests/cuda/gpus.h"

int main(int count, char** words) {
  constexpr int kSkipped = 77;
  testing::InitGoogleTest(&count, words);
  const int status = RUN_ALL_TESTS();
  return status == 0 && ortrain::testing::all_gpus().empty() ? kSkipped : status;
}
