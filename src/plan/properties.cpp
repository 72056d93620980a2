#include "plan/properties.h"

namespace sluice {
namespace {

using Result = OpProperties::Result;
using Reach = OpProperties::Reach;
using Matrices = OpProperties::Matrices;
using Use = Matrices::Use;

void append(OpProperties::Weights& list, const std::vector<Weight>& weights) {
  for (const Weight& weight : weights) list.push_back(&weight);
}

OpProperties of(const Embed& op) {
  return {{}, Result::over(op.residual, op.out), Reach::Rows, {Use::LookedUp, {&op.table}}};
}

// Its table is neither placed nor repacked.
OpProperties of(const NgramEmbed& op) { return {{}, Result::fresh(op.out), Reach::FillsCache, Matrices::none()}; }

OpProperties of(const Feed& op) { return {{}, Result::fresh(op.out), Reach::Rows, Matrices::none()}; }

OpProperties of(const Linear& op) {
  OpProperties::Weights weights;
  for (const Projection& part : op.parts) weights.push_back(&part.weight);
  return {{op.in.value}, Result::over(op.residual, op.out), Reach::Rows, {Use::Multiplied, weights}};
}

OpProperties of(const GatedLinear& op) {
  return {{op.in.value}, Result::fresh(op.out), Reach::Rows, {Use::Multiplied, {&op.gate, &op.up}}};
}

OpProperties of(const HeadLinear& op) {
  OpProperties::Weights weights;
  append(weights, op.matrices);
  return {{op.in}, Result::fresh(op.out), Reach::Rows, {Use::Multiplied, weights}};
}

OpProperties of(const Combine& op) {
  OpProperties::Values reads{op.in};
  if (op.gate) reads.push_back(*op.gate);
  if (op.in_place) return {{}, Result::over(op.in, op.out), Reach::Rows, Matrices::none()};
  return {reads, Result::over(op.residual, op.out), Reach::Rows, Matrices::none()};
}

OpProperties of(const MixStreams& op) {
  return {{op.in, op.gates}, Result::fresh(op.out), Reach::Rows, Matrices::none()};
}

OpProperties of(const SpreadStreams& op) {
  OpProperties::Values reads{op.in};
  if (op.gates) reads.push_back(*op.gates);
  return {reads, Result::over(op.residual, op.out), Reach::Rows, Matrices::none()};
}

OpProperties of(const MatchStreams& op) {
  return {{op.first, op.second}, Result::fresh(op.out), Reach::Rows, Matrices::none()};
}

OpProperties of(const Route& op) { return {{op.logits}, Result::fresh(op.out), Reach::Rows, Matrices::none()}; }

OpProperties of(const Experts& op) {
  OpProperties::Weights weights;
  for (const ExpertWeights* each : {&op.gate, &op.up, &op.down}) append(weights, each->matrices);
  return {{op.in.value, op.routes}, Result::after_reading(op.residual, op.out), Reach::Rows, {Use::Routed, weights}};
}

OpProperties of(const RopeAndStore& op) {
  return {{op.qkv}, Result::fresh(op.out), op.stores ? Reach::FillsCache : Reach::Rows, Matrices::none()};
}

OpProperties of(const RopeAndStoreLatent& op) {
  return {{op.queries, op.latent}, Result::fresh(op.out), Reach::FillsCache, Matrices::none()};
}

OpProperties of(const StoreBlockKeys& op) {
  return {{op.in}, Result::fresh(op.out), Reach::FillsCache, Matrices::none()};
}

OpProperties of(const SelectBlocks& op) {
  return {{op.queries}, Result::fresh(op.out), Reach::ReadsCache, Matrices::none()};
}

OpProperties of(const Attention& op) {
  const Reach reach = op.visibility == Visibility::Run ? Reach::WholeRun : Reach::ReadsCache;
  OpProperties::Values reads{op.queries};
  if (op.blocks) reads.push_back(op.blocks->numbers);
  return {reads, Result::fresh(op.out), reach, Matrices::none()};
}

OpProperties of(const Hadamard& op) { return {{op.in}, Result::fresh(op.out), Reach::Rows, Matrices::none()}; }

OpProperties of(const ShortConvolution& op) {
  return {{op.in}, Result::fresh(op.out), Reach::FillsCache, Matrices::none()};
}

OpProperties of(const GatedDelta& op) {
  return {{op.qkv, op.gates}, Result::fresh(op.out), Reach::FillsCache, Matrices::none()};
}

OpProperties of(const SelectiveScan& op) {
  return {{op.in, op.steps}, Result::fresh(op.out), Reach::FillsCache, Matrices::none()};
}

OpProperties of(const Pool& op) {
  return {
      {op.in}, Result::fresh(op.out), op.kind == Pool::Kind::Last ? Reach::Rows : Reach::WholeRun, Matrices::none()};
}

OpProperties of(const BlockConvolution& op) {
  return {{op.in, op.offsets}, Result::fresh(op.out), Reach::WholeRun, Matrices::none()};
}

OpProperties of(const Candidates& op) {
  OpProperties::Values reads{op.logits};
  if (op.extra) reads.push_back(*op.extra);
  return {reads, Result::fresh(op.out), Reach::Rows, Matrices::none()};
}

OpProperties of(const SelectRows& op) { return {{op.in}, Result::fresh(op.out), Reach::Rows, Matrices::none()}; }

OpProperties of(const Emit& op) { return {{op.in}, Result::none(), Reach::Rows, Matrices::none()}; }

OpProperties of(const Splice& op) { return {{}, Result::over(op.residual, op.out), Reach::Rows, Matrices::none()}; }

OpProperties of(const Copy& op) { return {{op.in}, Result::over(op.rest, op.out), Reach::Rows, Matrices::none()}; }

OpProperties of(const Deliver& op) { return {{op.in}, Result::none(), Reach::Rows, Matrices::none()}; }

OpProperties of(const Sample& op) { return {{op.logits}, Result::none(), Reach::Rows, Matrices::none()}; }

}  // namespace

OpProperties properties(const Op& op) {
  return std::visit([](const auto& known) { return of(known); }, op);
}

}  // namespace sluice
