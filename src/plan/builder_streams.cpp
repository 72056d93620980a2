// The builder's ops on several residual streams.

#include "base/error.h"
#include "plan/builder.h"

namespace sluice {
namespace {

void check_streams(int first, int second, int streams) {
  require(first == second && streams > 0 && first % streams == 0, "rows of {} and of {} are not the same {} streams",
          first, second, streams);
}

}  // namespace

Value PlanBuilder::mix_streams(Value in, Value gates, int streams) {
  check_streams(width(in), width(gates), streams);
  const Value out = add_value(width(in) / streams, plan_[in].rows);
  plan_.ops.emplace_back(MixStreams{in, gates, out});
  return out;
}

Value PlanBuilder::spread_streams(Value in, int streams, SpreadOptions options) {
  const Value out = add_value(int64_t{width(in)} * streams, plan_[in].rows);
  if (options.gates)
    require(width(*options.gates) == streams, "a layer has {} gates for {} streams", width(*options.gates), streams);
  if (options.residual) check_streams(width(out), width(*options.residual), streams);
  plan_.ops.emplace_back(SpreadStreams{in, options.gates, options.gain, options.residual, out});
  return out;
}

Value PlanBuilder::match_streams(Value first, Value second, int streams) {
  check_streams(width(first), width(second), streams);
  const Value out = add_value(streams, plan_[first].rows);
  plan_.ops.emplace_back(MatchStreams{first, second, out});
  return out;
}

}  // namespace sluice
