// The ops on several residual streams: each alone, and as they make up a hyper-connection.

#include "backend/cuda/lower_streams.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/cuda/ops/streams.h"
#include "backend/cuda/product.h"
#include "plan/properties.h"

namespace sluice::cuda {
namespace {

StreamShape shape_of(const Plan& plan, Value all, Value one) {
  return {plan[all].width / plan[one].width, plan[one].width};
}

SpreadArgs spread_arguments(Lowering& lowering, const SpreadStreams& op) {
  return {.shape = shape_of(lowering.plan, op.out, op.in),
          .in = lowering.floats(op.in),
          .gates = op.gates ? lowering.floats(*op.gates) : nullptr,
          .gain = op.gain,
          .accumulate = op.residual.has_value(),
          .out = lowering.floats(op.out)};
}

// Consecutive ops, of which `spread` and `writes` may be absent.
struct Connection {
  const SpreadStreams* spread = nullptr;
  const Combine* norm = nullptr;
  const Linear* writes = nullptr;
  const Linear* down = nullptr;
  const Combine* silu = nullptr;
  const Linear* up = nullptr;
  const MixStreams* mix = nullptr;
  int end = 0;  // the index after the last
};

bool only_does(const Plan& plan, const Combine& op, bool norm, Activation activation) {
  return plan[op.in].width == plan[op.out].width && op.norm.has_value() == norm && op.activation == activation &&
         !op.gate && !op.residual && op.scale == 1 && op.softcap == 0;
}

// With an RMS norm of each stream.
bool only_normalises(const Plan& plan, const Combine& op, const StreamShape& shape) {
  return only_does(plan, op, true, Activation::Identity) && op.norm->kind == Norm::Kind::Rms && op.norm->bias.empty() &&
         op.norm->groups == shape.streams && op.norm->group_size() == shape.width;
}

bool only_multiplies(const Linear& op, Value in) {
  return op.in.value == in && !op.in.norm && !op.residual && op.parts.size() == 1 && op.parts.front().bias.empty();
}

// Whether a later op reads a value that the fused kernels do not leave behind.
bool is_read_later(const Plan& plan, const Connection& ops) {
  const std::array inner{ops.norm->out, ops.down->out, ops.silu->out, ops.up->out};
  return std::ranges::any_of(std::span(plan.ops).subspan(ops.end), [&](const Op& op) {
    const OpProperties::Values reads = properties(op).reads;
    return std::ranges::find_first_of(reads, inner) != reads.end();
  });
}

std::optional<Connection> find_connection(const Plan& plan, int first) {
  Connection ops{.end = first};
  const auto take = [&]<class Kind>(const Kind*& op) {
    op = ops.end < std::ssize(plan.ops) ? std::get_if<Kind>(&plan.ops[ops.end]) : nullptr;
    ops.end += op != nullptr ? 1 : 0;
    return op != nullptr;
  };
  take(ops.spread);
  if (!take(ops.norm) || !take(ops.writes)) return std::nullopt;
  if (!take(ops.down)) std::swap(ops.down, ops.writes);
  if (!take(ops.silu) || !take(ops.up) || !take(ops.mix)) return std::nullopt;

  const Value normed = ops.norm->out;
  const StreamShape shape = shape_of(plan, ops.mix->in, ops.mix->out);
  const bool is_wired =
      (ops.spread == nullptr || (ops.spread->out == ops.norm->in && plan[ops.spread->in].width == shape.width)) &&
      only_normalises(plan, *ops.norm, shape) && only_multiplies(*ops.down, normed) &&
      (ops.writes == nullptr ||
       (only_multiplies(*ops.writes, normed) && plan[ops.writes->out].width == shape.streams)) &&
      ops.silu->in == ops.down->out && only_does(plan, *ops.silu, false, Activation::Silu) &&
      only_multiplies(*ops.up, ops.silu->out) && ops.mix->in == normed && ops.mix->gates == ops.up->out;
  if (!is_wired) return std::nullopt;
  const bool fits =
      shape.width % 8 == 0 && shape.width <= StreamNormArgs::kMaxWidth && plan[normed].width % kSlabColumns == 0;
  return fits && !is_read_later(plan, ops) ? std::optional(ops) : std::nullopt;
}

// Makes the normalised streams an operand in scratch memory: their own buffer may be that of the spread's input.
Stage lower_norm(Lowering& lowering, const Connection& ops) {
  const Norm& norm = *ops.norm->norm;
  DeviceValue& normed = lowering.activations[ops.norm->out];
  normed = lowering.activations.scratch_operand(Scratch::Result, normed.width, normed.extent);
  std::vector<float> weight = norm.weight;
  const float largest = std::abs(std::ranges::max(weight, {}, [](float value) { return std::abs(value); }));
  normed.scale = scale_for_f16(largest * std::sqrt(static_cast<float>(norm.group_size())));
  for (float& value : weight) value *= normed.scale;

  const SpreadArgs nothing{.shape = {norm.groups, norm.group_size()}, .out = lowering.floats(ops.norm->in)};
  const StreamNormArgs fixed{ops.spread != nullptr ? spread_arguments(lowering, *ops.spread) : nothing,
                             lowering.weights.floats(weight), norm.epsilon};
  const char* name = ops.spread != nullptr ? "spread + norm" : "norm";
  return {{name, name}, [fixed, out = normed](const Batch& batch) {
            StreamNormArgs args = fixed;
            args.spread.shape.tokens = out.rows(batch);
            args.out = out.operand(batch);
            norm_streams(batch.queue, args);
          }};
}

// The product of the Linears, which have one part each.
Stage lower_product(Lowering& lowering, const std::vector<const Linear*>& ops, Matrix& matrix) {
  std::vector<Weight> weights;
  std::vector<std::vector<Weight>> lists;
  Epilogue epilogue{.out = lowering.floats(ops.front()->out), .width = lowering.plan[ops.front()->out].width};
  for (const Linear* op : ops) {
    epilogue.places.at(weights.size()) = {lowering.floats(op->out), lowering.plan[op->out].width};
    weights.push_back(op->parts.front().weight);
    lists.push_back({weights.back()});
  }
  matrix = lowering.weights.stacked(lists);
  const ProductInput in(lowering, ops.front()->in);
  const ProductKernel kernel = choose_product(lowering, {in.operand().extent, weights});
  return {kernel.names(""), [=](const Batch& batch) { in.multiply(batch, kernel, matrix, epilogue); }};
}

template <class Kind>
const Kind* writer_of(const Plan& plan, Value value) {
  for (const Op& each : plan.ops) {
    if (const auto* op = std::get_if<Kind>(&each); op != nullptr && op->out == value) return op;
  }
  return nullptr;
}

}  // namespace

// A mix of normalised streams is no larger than their mean, had each column the largest of its weights.
std::vector<float> bounding_weights(const Plan& plan, const Input& input) {
  if (input.norm) return input.norm->weight;
  const auto* mix = writer_of<MixStreams>(plan, input.value);
  const auto* normed = mix != nullptr ? writer_of<Combine>(plan, mix->in) : nullptr;
  if (normed == nullptr || !only_normalises(plan, *normed, shape_of(plan, mix->in, mix->out))) return {};
  std::vector<float> largest(plan[mix->out].width);
  for (size_t at = 0; at < normed->norm->weight.size(); ++at)
    largest[at % largest.size()] = std::max(largest[at % largest.size()], std::abs(normed->norm->weight[at]));
  return largest;
}

Stage lower(Lowering& lowering, const MixStreams& op) {
  const DeviceValue in = lowering.activations[op.in];
  const StreamMixArgs fixed{.shape = shape_of(lowering.plan, op.in, op.out),
                            .gates = lowering.floats(op.gates),
                            .out = lowering.floats(op.out)};
  return {{"mix", "mix"}, [=](const Batch& batch) {
            StreamMixArgs args = fixed;
            args.shape.tokens = in.rows(batch);
            args.in = in.view(batch);
            mix_streams(batch.queue, args);
          }};
}

Stage lower(Lowering& lowering, const SpreadStreams& op) {
  return {{"spread", "spread"},
          [fixed = spread_arguments(lowering, op), out = lowering.activations[op.out]](const Batch& batch) {
            SpreadArgs args = fixed;
            args.shape.tokens = out.rows(batch);
            spread_streams(batch.queue, args);
          }};
}

Stage lower(Lowering& lowering, const MatchStreams& op) {
  const DeviceValue out = lowering.activations[op.out];
  const MatchArgs fixed{{out.width, lowering.plan[op.first].width / out.width},
                        lowering.floats(op.first),
                        lowering.floats(op.second),
                        out.floats()};
  return {{"match", "match"}, [=](const Batch& batch) {
            MatchArgs args = fixed;
            args.shape.tokens = out.rows(batch);
            match_streams(batch.queue, args);
          }};
}

std::vector<Stage> lower_connection(Lowering& lowering, const std::function<void(int op)>& place) {
  const int first = lowering.op;
  const std::optional<Connection> ops = find_connection(lowering.plan, first);
  if (!ops) return {};
  const auto within = [](int op) -> Stage {
    const std::string name = fmt::format("in the kernel of op {}", op);
    return {{name, name}, [](const Batch&) {}};
  };
  std::vector<Stage> stages{lower_norm(lowering, *ops)};
  if (ops->spread != nullptr) stages.push_back(within(first));

  const DeviceValue normed = lowering.activations[ops->norm->out];
  LowRankMixArgs fixed{.shape = shape_of(lowering.plan, ops->mix->in, ops->mix->out),
                       .in_scale = 1 / normed.scale,
                       .writes = ops->writes != nullptr ? lowering.floats(ops->writes->out) : nullptr,
                       .out = lowering.floats(ops->mix->out)};
  const auto products = static_cast<int>(stages.size());
  place(ops->end - 4);
  stages.push_back(lower_product(
      lowering, ops->writes != nullptr ? std::vector{ops->writes, ops->down} : std::vector{ops->down}, fixed.down));
  if (ops->writes != nullptr) stages.push_back(within(first + products));
  stages.push_back(lower(lowering, *ops->silu));
  place(ops->end - 2);
  stages.push_back(lower_product(lowering, {ops->up}, fixed.up));
  stages.push_back(lower(lowering, *ops->mix));
  if (!fixed.is_supported(lowering.gpu)) return stages;

  // A prompt keeps those stages, and the first of them does the work of all for other rows.
  const int most_rows = normed.extent == ValueInfo::Rows::Tokens ? bucket_for(lowering.limits.generated_rows)
                                                                 : lowering.activations.capacity(normed.extent);
  fixed.partials =
      reinterpret_cast<float*>(lowering.activations.scratch(Scratch::GateAndUp, fixed.partial_bytes(most_rows)));
  for (int index = products; index < std::ssize(stages); ++index) {
    Stage& stage = stages[index];
    const bool leads = index == products;
    stage.kernels.generated = leads ? "low-rank mix mma" : within(first + products).kernels.generated;
    if (normed.extent == ValueInfo::Rows::Outputs) stage.kernels.prompt = stage.kernels.generated;
    stage.launch = [=, prefill = std::move(stage.launch)](const Batch& batch) {
      if (normed.is_prefill(batch)) return prefill(batch);
      if (!leads) return;
      LowRankMixArgs args = fixed;
      args.shape.tokens = normed.rows(batch);
      args.in = normed.operand(batch);
      low_rank_mix(batch.queue, args);
    };
  }
  return stages;
}

}  // namespace sluice::cuda
