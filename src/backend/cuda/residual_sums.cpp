#include "backend/cuda/residual_sums.h"

#include <array>
#include <map>
#include <utility>

#include "backend/cuda/fusion.h"

namespace sluice::cuda {
namespace {

// All of a GEMV's blocks read the row and its residual while some already write, so neither may lie where the product
// or the sum goes. A chain of sums, each of which is the next one's residual, therefore takes turns with two of each.
// Only its first reads the residual stream's own buffer, and only its last writes it.
struct Places {
  std::array<float*, 2> rows;
  std::array<float*, 2> sums;
};

class SumFuser {
 public:
  SumFuser(Lowering& lowering, std::vector<Stage>& stages)
      : lowering_(lowering), plan_(lowering.plan), stages_(stages), readers_(count_readers(plan_)) {}

  // Whether the op is such a Combine, between a Linear that makes its row and a product that reads its result.
  bool is_sum(int at) const {
    const auto* sum = std::get_if<Combine>(&plan_.ops[at]);
    if (sum == nullptr || !has_plain_form(*sum) || !has_product(at - 1) || !has_product(at + 1)) return false;
    const auto* before = std::get_if<Linear>(&plan_.ops[at - 1]);
    if (before == nullptr || before->residual || before->out != sum->in || readers_[sum->in.id] != 1) return false;
    if (const auto* after = std::get_if<Linear>(&plan_.ops[at + 1]))
      return after->in.value == sum->out && !after->residual;
    return std::get<GatedLinear>(plan_.ops[at + 1]).in.value == sum->out;
  }

  // Whether nothing reads the first sum but its product and the second.
  bool leads_to(int first, int second) const {
    const Value sum = combine(first).out;
    return combine(second).residual == sum && readers_[sum.id] == ops_in_product(first + 1) + 1;
  }

  void fuse(const std::vector<int>& chain) {
    if (chain.size() < 2) return;
    const Places& places = places_for(plan_[combine(chain.front()).out].width);
    const float* residual = lowering_.floats(*combine(chain.front()).residual);
    for (const int at : chain) {
      turn_ = 1 - turn_;
      float* const out = at == chain.back() ? lowering_.floats(combine(at).out) : places.sums[turn_];
      write_to(at - 1, places.rows[turn_]);
      sum_in_product(at, places.rows[turn_], residual, out);
      residual = out;
    }
  }

 private:
  const Combine& combine(int at) const { return std::get<Combine>(plan_.ops[at]); }

  bool has_product(int at) const {
    return at >= 0 && at < std::ssize(stages_) && stages_[at].parts.type() == typeid(DenseProduct);
  }

  bool has_plain_form(const Combine& op) const {
    const int width = plan_[op.out].width;
    return op.residual && op.norm && op.norm->is_plain() && op.norm->group_size() == width && !op.gate &&
           op.activation == Activation::Identity && op.softcap == 0 && plan_[op.in].width == width && width % 4 == 0 &&
           width <= ResidualSum::kMostColumns;
  }

  int ops_in_product(int first) const {
    const auto most = static_cast<int>(linears_in_one_product(std::span(plan_.ops).subspan(first)));
    int count = 1;
    while (count < most && !has_product(first + count)) ++count;
    return count;
  }

  const Places& places_for(int width) {
    const auto take = [&] {
      return lowering_.workspace.take<float>(int64_t{bucket_for(lowering_.limits.generated_rows)} * width);
    };
    if (!places_.contains(width)) places_[width] = {{take(), take()}, {take(), take()}};
    return places_[width];
  }

  void write_to(int at, float* rows) {
    change_product(at, [&](DenseProduct& product) {
      for (Epilogue::Place& place : product.epilogue.places) {
        if (place.out != nullptr) place.out = rows + (place.out - product.epilogue.out);
      }
      product.epilogue.out = rows;
    });
  }

  void sum_in_product(int at, const float* rows, const float* residual, float* out) {
    const Combine& op = combine(at);
    change_product(at + 1, [&](DenseProduct& product) {
      NormSource source = product.in.source();
      source.rows = rows;
      source.sum = {.residual = residual,
                    .out = out,
                    .weight = lowering_.weights.floats(op.norm->weight),
                    .reciprocal_width = 1.0F / static_cast<float>(source.width),
                    .epsilon = op.norm->epsilon,
                    .scale = op.scale};
      product.in = product.in.made_from(source);
    });
    replace_generated(stages_[at], fmt::format("in the product of op {}", at + 1), [](const Batch&) {});
  }

  void change_product(int at, auto change) {
    Stage& stage = stages_[at];
    auto& product = std::any_cast<DenseProduct&>(stage.parts);
    change(product);
    replace_generated(stage, stage.kernels.generated, [product](const Batch& batch) { product.launch(batch); });
  }

  Lowering& lowering_;
  const Plan& plan_;
  std::vector<Stage>& stages_;
  std::vector<int> readers_;
  std::map<int, Places> places_;  // by width
  int turn_ = 0;
};

}  // namespace

void fuse_residual_sums(Lowering& lowering, std::vector<Stage>& stages) {
  SumFuser fuser(lowering, stages);
  std::vector<int> chain;
  for (int at = 0; at < std::ssize(stages); ++at) {
    if (!fuser.is_sum(at)) continue;
    if (!chain.empty() && !fuser.leads_to(chain.back(), at)) fuser.fuse(std::exchange(chain, {}));
    chain.push_back(at);
  }
  fuser.fuse(chain);
}

}  // namespace sluice::cuda
