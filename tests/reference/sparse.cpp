// The ops that choose blocks for attention, and rows of a table of n-grams.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/interpreter.h"

namespace sluice::reference {
namespace {

Estimate as_f16(Estimate x) { return rounded({x.value, x.spread + square(kF16Subnormal)}, kF16); }

}  // namespace

Row Interpreter::evaluate(const StoreBlockKeys& op, Place place) {
  Row queries = columns(value(op.in, place), 0, plan_[op.out].width);
  for (size_t first = 0; first < queries.size(); first += op.indexer.size) {
    const std::span head = std::span(queries).subspan(first, op.indexer.size);
    normalise(head, op.query_norm);
    rotate(op.rope, place, head);
  }
  return queries;
}

const Row& Interpreter::block_key(const Indexer& indexer, int sequence, int block) {
  const int first = block * indexer.block;
  Row& key = stored_[{indexer.slot, {sequence, first}}].keys;
  if (!key.empty()) return key;
  const auto& op = std::get<StoreBlockKeys>(*storers_.at(indexer.slot));
  key.resize(indexer.size);
  for (int position = first; position < first + indexer.block; ++position) {
    const Row own = columns(value(op.in, {sequence, position}), plan_[op.out].width, indexer.size);
    for (size_t i = 0; i < key.size(); ++i) key[i] = key[i] + as_f16(own[i]) * Estimate{1.0 / indexer.block};
  }
  normalise(key, op.key_norm);
  rotate(op.rope, {sequence, first}, key);
  for (Estimate& x : key) x = as_f16(x);
  return key;
}

// Where rounding may move a block across the cut, every number gets a spread that allows any other.
Row Interpreter::evaluate(const SelectBlocks& op, Place place) {
  const int wanted = plan_[op.out].width;
  const int complete = (place.position + 1) / op.indexer.block;
  std::vector<int> order(std::max(wanted, complete));
  std::iota(order.begin(), order.end(), 0);
  bool is_open = false;
  if (complete > wanted) {
    const Row& queries = value(op.queries, place);
    Row scores(complete);
    for (int block = 0; block < complete; ++block) {
      const Row& key = block_key(op.indexer, place.sequence, block);
      for (size_t first = 0; first < queries.size(); first += key.size()) {
        Sum dot;
        for (size_t i = 0; i < key.size(); ++i)
          dot.add(rounding_.half_products ? as_f16(queries[first + i]) : queries[first + i], key[i]);
        const Estimate product = dot.total();
        if (product.value > -product.tolerance())
          scores[block] = scores[block] + Estimate{std::max(0.0, product.value), product.spread};
      }
    }
    std::ranges::stable_sort(order, [&](int a, int b) { return scores[a].value > scores[b].value; });
    const auto doubt = [&](int block) { return scores[block].spread > 0 ? scores[block].tolerance() : 0; };
    double least_kept = HUGE_VAL;
    for (const int block : std::span(order).first(wanted))
      least_kept = std::min(least_kept, scores[block].value - doubt(block));
    is_open = std::ranges::any_of(std::span(order).subspan(wanted),
                                  [&](int block) { return scores[block].value + doubt(block) > least_kept; });
  }
  order.resize(wanted);
  std::ranges::sort(order);
  Row out;
  for (const int block : order) out.push_back({static_cast<double>(block), is_open ? square(complete) : 0});
  return out;
}

Row Interpreter::evaluate(const NgramEmbed& op, Place place) {
  const NgramHash& hash = op.hash;
  const std::vector<Token>& text = sequences_.at(place.sequence);
  int start = place.position;  // of the tokens that follow the last boundary
  while (start > 0 && text[start - 1] != hash.boundary) --start;
  Row out;
  for (size_t head = 0; head < hash.heads.size(); ++head) {
    const auto order = static_cast<int>(2 + head * (hash.order() - 1) / hash.heads.size());
    uint64_t mixed = 0;
    for (int back = 0; back < order; ++back)
      mixed ^= hash.multipliers[back] * (place.position - back >= start ? text[place.position - back] : hash.boundary);
    int64_t row = hash.heads[head].first_row + static_cast<int64_t>(mixed % hash.heads[head].rows);
    auto part = op.table.begin();
    for (; row >= part->rows; ++part) row -= part->rows;
    std::vector<float> weights(part->columns);
    decode(part->format, part->row(row), weights);
    for (const float weight : weights) out.push_back(Estimate{weight} * Estimate{part->scale});
  }
  return out;
}

}  // namespace sluice::reference
