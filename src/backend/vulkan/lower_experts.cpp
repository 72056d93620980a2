// Route and Experts.

#include <algorithm>
#include <optional>
#include <utility>

#include "backend/vulkan/product.h"
#include "base/error.h"

namespace sluice::vulkan {
namespace {

struct RouteArguments {
  Address logits, selection_bias, expert_scales, target;
  int softmax, groups, groups_used, group_best, renormalizes;
  float scale;
};
struct GroupArguments {
  Address routes, blocks;
  int tokens, used, block_count, block_lines;
};
struct MixArguments {
  Address results, routes, target, cpu_results, is_cpus;
  int columns, adds;
};
struct CountArguments {
  Address routes, counts;
  int tokens, used;
};

// Whether the chosen experts are those with the largest logits.
bool follows_logits(const Route& op) {
  return op.scoring == Routing::Scoring::Softmax && op.selection_bias.empty() && op.groups_used == op.groups;
}

// Whether the op at `index` is a Route that its experts' stage records, beside their first product. That product then
// finds its experts in the logits, and one wait falls away.
bool is_left_to_experts(const Lowering& lowering, int index) {
  const Route* route = lowering.op_at<Route>(index);
  if (route == nullptr || !lowering.tuning.fuses || !follows_logits(*route)) return false;
  const std::vector<int>& readers = lowering.readers[route->out.id];
  const Experts* experts = readers.empty() ? nullptr : lowering.op_at<Experts>(readers.front());
  return experts != nullptr && experts->routes == route->out && readers.front() - index <= kRestingOps &&
         64 * experts->count() <= lowering.tuning.shared_bytes &&
         lowering.plan[route->logits].width == experts->count() && lowering.readers[route->logits.id].back() == index;
}

Stage route_stage(Lowering& lowering, const Route& op) {
  const DeviceValue logits = lowering[op.logits];
  const int most = (lowering.tuning.shared_bytes - 2048 - 8 * op.used) / 24;
  require(logits.width <= most, "a router has {} experts, and shared memory has room for {}", logits.width, most);
  const RouteArguments arguments{.logits = logits.address,
                                 .selection_bias = lowering.weights.put(op.selection_bias),
                                 .expert_scales = lowering.weights.put(op.expert_scales),
                                 .target = lowering[op.out].address,
                                 .softmax = op.scoring == Routing::Scoring::Softmax,
                                 .groups = op.groups,
                                 .groups_used = op.groups_used,
                                 .group_best = op.group_best,
                                 .renormalizes = op.renormalize,
                                 .scale = op.scale};
  const int threads = std::min(round_up(logits.width, 32), lowering.tuning.row_threads());
  const Pipeline* route = lowering.pipeline({"route", {threads, logits.width, op.used, follows_logits(op)}});
  return {{"route", "route"}, [=](const Batch& batch) {
            batch.recorder.dispatch(route, arguments, {1, batch.count(logits.extent)},
                                    {{arguments.logits}, {arguments.target}});
          }};
}

// The Route that the op being lowered must record, or null.
const Route* route_left_to(const Lowering& lowering, const Experts& op) {
  for (int index = lowering.op - kRestingOps; index < lowering.op; ++index) {
    const Route* route = lowering.op_at<Route>(index);
    if (route != nullptr && route->out == op.routes && lowering.readers[route->out.id].front() == lowering.op)
      return is_left_to_experts(lowering, index) ? route : nullptr;
  }
  return nullptr;
}

void reserve_lines(Lowering& lowering, const Experts& op, Extent extent, int used) {
  const auto lines = static_cast<int>(lowering.most_rows(extent)) * used;
  const auto blocks_of = [&](bool prefill, int count) {
    // The blocks are smallest in the shortest prompt, and in the widest generated step.
    const int block_lines = expert_block_lines(lowering.tuning, prefill, prefill ? 0 : count, op.count());
    return block_lines == 0 ? 0 : most_expert_blocks(block_lines, count, op.count());
  };
  const int most_blocks =
      std::max(blocks_of(true, lines), blocks_of(false, static_cast<int>(lowering.most_decode_rows(extent)) * used));
  require(most_blocks <= kMaxGroups, "a step has too many tokens for {} experts each; lower -ub", used);
  lowering.reserve(Scratch::Hidden, int64_t{4} * lines * op.up.matrices.front().rows);
  lowering.reserve(Scratch::Results, int64_t{4} * lines * lowering[op.out].width);
  lowering.reserve(Scratch::Blocks, int64_t{4} * (4 * most_blocks + lines));
}

// An op's experts that the CPU computes for generated tokens.
class CpuShare {
 public:
  CpuShare(Lowering& lowering, const Experts& op)
      : cpu_(*lowering.cpu_experts),
        in_(lowering[op.in.value]),
        routes_(lowering[op.routes]),
        threads_(lowering.tuning.row_threads()),
        copy_(lowering.pipeline({"copy_rows", {threads_}})) {
    const std::span<const int> missing = lowering.weights.residence().missing;
    std::vector<uint32_t> is_cpus(op.count());
    for (const int expert : missing) is_cpus[expert] = 1;
    is_cpus_ = lowering.weights.put(is_cpus);
    if (lowering.pipelines != nullptr) work_ = lowering.cpu_experts->work_for(op, routes_.width / 2, missing);
  }

  void begin(const Batch& batch) const {
    for (const auto& [from, to] : {std::pair{in_, cpu_.inputs()}, {routes_, cpu_.routes()}}) {
      batch.recorder.dispatch(copy_, CopyArguments{from.address, to, 0, from.width, from.width, from.width},
                              {ceil_div(from.width, threads_), batch.count(in_.extent)}, {{from.address}, {to}});
    }
    batch.recorder.feed_host();
  }

  void finish(const Batch& batch, MixArguments& mix) const {
    batch.recorder.await_host([work = work_, tokens = batch.count(in_.extent)] { work(tokens); });
    mix.cpu_results = cpu_.results();
    mix.is_cpus = is_cpus_;
  }

 private:
  const CpuExperts& cpu_;
  DeviceValue in_;
  DeviceValue routes_;
  int threads_;
  const Pipeline* copy_;
  Address is_cpus_ = 0;
  std::function<void(int)> work_;
};

class ExpertLayer {
 public:
  ExpertLayer(Lowering& lowering, const Experts& op);

  KernelChoice kernels() const;
  void operator()(const Batch& batch) const;

 private:
  void add_products(Lowering& lowering, const Experts& op, bool by_logits);

  const Tuning& tuning_;
  DeviceValue in_;
  DeviceValue routes_;
  DeviceValue out_;
  int experts_;
  int used_;
  bool adds_;
  bool mixes_ = false;  // whether the second product does, where lines are not in blocks
  Stage route_;         // if it is left to this
  Address first_choices_;
  std::optional<CpuShare> cpu_;
  std::optional<GatedProduct> first_;
  std::optional<Product> second_;
  const Pipeline* group_;
  const Pipeline* mix_;
  const Pipeline* count_ = nullptr;
  Address counts_ = 0;
};

ExpertLayer::ExpertLayer(Lowering& lowering, const Experts& op)
    : tuning_(lowering.tuning),
      in_(lowering[op.in.value]),
      routes_(lowering[op.routes]),
      out_(lowering[op.out]),
      experts_(op.count()),
      used_(routes_.width / 2),
      adds_(op.residual.has_value()),
      first_choices_(routes_.address),
      group_(lowering.pipeline({"group_experts", {tuning_.row_threads(), experts_}})),
      mix_(lowering.pipeline({"mix_experts", {tuning_.row_threads(), used_}})) {
  constexpr int kMostMixed = 16;
  reserve_lines(lowering, op, in_.extent, used_);
  const std::span<const int> missing = lowering.weights.residence().missing;
  if (lowering.cpu_experts != nullptr && !missing.empty()) cpu_.emplace(lowering, op);
  mixes_ = tuning_.fuses && used_ <= kMostMixed && !cpu_;
  const Route* own_route = route_left_to(lowering, op);
  if (own_route != nullptr) {
    route_ = route_stage(lowering, *own_route);
    first_choices_ = lowering[own_route->logits].address;
  }
  add_products(lowering, op, own_route != nullptr);
  if (!lowering.plan.text().ops.contains(lowering.op)) return;
  counts_ = lowering.traffic.watch(experts_, missing, lowering.weights.take_shelves());
  if (counts_ != 0) count_ = lowering.pipeline({"count_experts", {tuning_.row_threads()}});
}

void ExpertLayer::add_products(Lowering& lowering, const Experts& op, bool by_logits) {
  const auto hidden = static_cast<int>(op.up.matrices.front().rows);
  ProductForm form = ProductForm::of(lowering, op.in, hidden);
  form.fan = used_;
  form.experts = experts_;
  form.picking = by_logits ? Picking::ByLogits : Picking::ByRoutes;
  form.shares_input = true;
  form.shares_with_cpu = cpu_.has_value();
  first_.emplace(lowering, Source{op.gate.matrices, op.gate.bias}, Source{op.up.matrices, op.up.bias}, op.gating, form);
  const Source down{op.down.matrices, op.down.bias};
  second_.emplace(lowering, lowering.weights.stacked({&down, 1}),
                  ProductForm{.extent = in_.extent,
                              .fan = used_,
                              .experts = experts_,
                              .picking = mixes_ ? Picking::Mixing : Picking::ByRoutes,
                              .source_pitch = hidden,
                              .target_pitch = out_.width,
                              .adds = adds_,
                              .shares_with_cpu = cpu_.has_value()});
}

KernelChoice ExpertLayer::kernels() const {
  const KernelChoice names = second_->kernels();
  return {names.prompt + ", by expert", names.generated + (cpu_ ? ", by expert, and the CPU" : ", by expert")};
}

void ExpertLayer::operator()(const Batch& batch) const {
  const int tokens = batch.count(in_.extent);
  if (tokens == 0) return;
  const int threads = tuning_.row_threads();
  const int block_lines = expert_block_lines(tuning_, batch.is_prefill(in_.extent), tokens * used_, experts_);
  const bool is_generated = batch.role == Role::Generated;
  const Address blocks = batch.scratch[Scratch::Blocks];
  const Address hidden = batch.scratch[Scratch::Hidden];
  MixArguments mix{.results = batch.scratch[Scratch::Results],
                   .routes = routes_.address,
                   .target = out_.address,
                   .columns = out_.width,
                   .adds = adds_};
  if (route_.record) route_.record(batch);
  if (cpu_ && is_generated) cpu_->begin(batch);
  if (block_lines != 0) {
    const int count = most_expert_blocks(block_lines, tokens * used_, experts_);
    batch.recorder.dispatch(group_, GroupArguments{routes_.address, blocks, tokens, used_, count, block_lines}, {},
                            {{routes_.address}, {blocks}});
  }
  first_->record(batch, in_.address, hidden, block_lines != 0 ? blocks : first_choices_);
  const bool is_mixed = mixes_ && block_lines == 0;
  second_->record(batch, hidden, is_mixed ? out_.address : mix.results, block_lines != 0 ? blocks : routes_.address);
  if (counts_ != 0 && is_generated) {
    batch.recorder.dispatch(count_, CountArguments{routes_.address, counts_, tokens, used_},
                            {ceil_div(experts_, threads)}, {{routes_.address}, {}});
  }
  if (is_mixed) return;
  if (cpu_ && is_generated) cpu_->finish(batch, mix);
  batch.recorder.dispatch(mix_, mix, {ceil_div(out_.width, threads), tokens},
                          {{mix.results, routes_.address}, {out_.address}});
}

}  // namespace

Stage lower(Lowering& lowering, const Route& op) {
  if (!is_left_to_experts(lowering, lowering.op)) return route_stage(lowering, op);
  return {{"route", "route, beside the experts"}, [](const Batch& /*batch*/) {}};
}

Stage lower(Lowering& lowering, const Experts& op) {
  const ExpertLayer layer(lowering, op);
  return {layer.kernels(), layer};
}

}  // namespace sluice::vulkan
