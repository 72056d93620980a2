// What the builder has for drafters.

#include <algorithm>
#include <array>

#include "base/arithmetic.h"
#include "base/error.h"
#include "plan/builder.h"
#include "plan/properties.h"

namespace sluice {
namespace {

// A byte-pair vocabulary begins with its most frequent tokens. In Qwen's, the first reach has all but about one in 300
// tokens of English and of code, and the second has Chinese too.
constexpr std::array kReaches{96 * 1024, 152 * 1024};
// Special tokens, such as those around a tool call, are at the end.
constexpr int kSpecialTokens = 512;

}  // namespace

// The ops from `first` on go before op `to`. They join a layer only if that is within it.
void PlanBuilder::move_ops(int first, int to) {
  const int count = next_op() - first;
  std::rotate(plan_.ops.begin() + to, plan_.ops.begin() + first, plan_.ops.end());
  for (OpRange& layer : plan_.layers) {
    if (layer.begin >= to) layer.begin += count;
    if (layer.end > to) layer.end += count;
  }
}

void PlanBuilder::extend_layer(int layer, const std::function<void(Value)>& add) {
  const int end = plan_.layers.at(layer).end;
  const std::optional<Value> result = properties(plan_.ops[end - 1]).result.value;
  require(result && plan_[*result].rows == ValueInfo::Rows::Tokens,
          "the drafter reads layer {}, which this model does not compute for all of a prompt", layer);
  const int first = next_op();
  add(*result);
  move_ops(first, end);
  plan_.layers[layer].end += next_op() - first;
}

void PlanBuilder::insert_before_selection(const std::function<void()>& add) {
  const auto selects = [](const Op& op) { return std::holds_alternative<SelectRows>(op); };
  const auto selection = static_cast<int>(std::ranges::find_if(plan_.ops, selects) - plan_.ops.begin());
  const int first = next_op();
  add();
  move_ops(first, selection);
}

void PlanBuilder::allow_shortlists(Value logits) {
  plan_.shortlists.logits = logits;
  const int specials = round_down(std::max(0, width(logits) - kSpecialTokens), VocabularyGap::kAlignment);
  for (const int reach : kReaches) {
    if (reach < specials) plan_.shortlists.gaps.push_back({reach, specials});
  }
}

Value PlanBuilder::block_convolution(BlockConvolution op) {
  const int columns = width(op.in);
  const int64_t taps = std::ssize(op.taps) / columns;
  require(op.group > 0 && columns % op.group == 0 && taps > 0 && taps * columns == std::ssize(op.taps) &&
              op.first_offset >= 0 && op.first_offset + taps * (columns / op.group) <= width(op.offsets),
          "a convolution of {} columns in groups of {} cannot have {} weights, and offsets from {} of {}", columns,
          op.group, op.taps.size(), op.first_offset, width(op.offsets));
  require(plan_[op.in].rows == ValueInfo::Rows::Tokens, "a convolution takes all of a step's tokens");
  const Value out = op.out = add_value(columns, ValueInfo::Rows::Tokens);
  plan_.ops.emplace_back(std::move(op));
  return out;
}

Value PlanBuilder::candidates(Value logits, int count, std::optional<Value> extra) {
  require(count > 0 && count <= std::min(width(logits), Candidates::kMaxCount), "cannot take {} candidates of {}",
          count, width(logits));
  const Value out = add_value(2 * count + (extra ? width(*extra) : 0), plan_[logits].rows);
  plan_.ops.emplace_back(Candidates{logits, count, extra, out});
  return out;
}

}  // namespace sluice
