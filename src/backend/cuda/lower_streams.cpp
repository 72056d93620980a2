#include "backend/cuda/lowering.h"
#include "base/error.h"

namespace sluice::cuda {

Stage lower(Lowering& /*lowering*/, const NgramEmbed& /*op*/) {
  fail("a table of n-grams has no kernel; use --device cpu");
}
Stage lower(Lowering& /*lowering*/, const MixStreams& /*op*/) {
  fail("mixing streams has no kernel; use --device cpu");
}
Stage lower(Lowering& /*lowering*/, const SpreadStreams& /*op*/) {
  fail("mixing streams has no kernel; use --device cpu");
}
Stage lower(Lowering& /*lowering*/, const MatchStreams& /*op*/) {
  fail("mixing streams has no kernel; use --device cpu");
}
Stage lower(Lowering& /*lowering*/, const StoreBlockKeys& /*op*/) {
  fail("sparse attention has no kernel; use --device cpu");
}
Stage lower(Lowering& /*lowering*/, const SelectBlocks& /*op*/) {
  fail("sparse attention has no kernel; use --device cpu");
}

}  // namespace sluice::cuda
