#include "backend/cpu/ops.h"

namespace sluice::cpu {

Ngrams::Ngrams(const Capacity& capacity, Carver& carver) {
  for (const Op& op : capacity.plan.ops) {
    if (const auto* embed = std::get_if<NgramEmbed>(&op)) tables_.try_emplace(embed->slot, capacity.plan, *embed);
  }
  ngrams_ = carver.take<Ngram>(tables_.empty() ? 0 : capacity.token_rows());
}

void Ngrams::run(const Context& context, const NgramEmbed& op) const {
  const int rows = context.rows(op.out);
  for (int row = 0; row < rows; ++row) {
    const FlatRow& token = context.tokens[row];
    const auto stored = [&](int position) -> Token& {
      return context.page({op.slot}, *token.run, position, 0).elements<Token>()[position % kPageTokens];
    };
    stored(token.position) = token.token;
    for (int back = 0; back < op.hash.order(); ++back)
      ngrams_[row][back] = back <= token.position ? stored(token.position - back) : kBeforeStart;
  }
  tables_.at(op.slot).read(context.pool, ngrams_, rows, context[op.out].data);
}

}  // namespace sluice::cpu
