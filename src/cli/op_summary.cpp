#include "cli/op_summary.h"

#include "base/overloaded.h"
#include "cli/console.h"

namespace sluice::cli {
namespace {

std::string show(const Weight& weight) {
  return fmt::format("{} {} {}x{}", weight.name, traits(weight.format).name, weight.rows, weight.columns);
}

std::string show(const ExpertWeights& experts) {
  return show(experts.matrices.front()) + (experts.bias.empty() ? "" : " + bias");
}

std::string show(const Routing& routing, int experts) {
  std::string text = fmt::format("{} of {} by {}", routing.used, experts,
                                 routing.scoring == Routing::Scoring::Softmax ? "softmax" : "sigmoid");
  if (!routing.selection_bias.empty()) text += " + bias";
  if (routing.groups > 1) text += fmt::format(", from {} of {} groups", routing.groups_used, routing.groups);
  if (routing.renormalize) text += ", renormalized";
  if (routing.scale != 1) text += fmt::format(", times {}", routing.scale);
  return text;
}

std::string show(const Heads& heads) { return fmt::format("{}/{} heads of {}", heads.queries, heads.kv, heads.size); }

const char* show(Activation activation) {
  switch (activation) {
    case Activation::Identity: return "linear";
    case Activation::Silu: return "silu";
    case Activation::Gelu: return "gelu";
    case Activation::Sigmoid: return "sigmoid";
    case Activation::GeluErf: return "exact gelu";
    case Activation::Tanh: return "tanh";
    case Activation::ReluSquared: return "relu squared";
  }
  return "";
}

std::string show(const Gating& gating) { return gating.clamped ? "clamped silu" : show(gating.activation); }

std::string show_unless_silu(const Gating& gating) { return show(gating) == "silu" ? "" : ", " + show(gating); }

const char* show(Pool::Kind kind) {
  switch (kind) {
    case Pool::Kind::Mean: return "mean";
    case Pool::Kind::First: return "first row";
    case Pool::Kind::Last: return "last row";
  }
  return "";
}

std::string show(const Combine& combine, int width) {
  std::string text = fmt::format("{} columns", width);
  if (combine.norm) text += combine.norm->kind == Norm::Kind::Layer ? ", layer norm" : ", norm";
  if (combine.activation != Activation::Identity) text += fmt::format(", {}", show(combine.activation));
  if (combine.gate) text += fmt::format(", {} gate", show(combine.gating));
  if (combine.residual) text += ", residual";
  if (combine.scale != 1) text += ", scaled";  // by a weight, which may differ in every layer
  if (combine.softcap != 0) text += fmt::format(", capped at {}", combine.softcap);
  return text;
}

const char* show_norm(const Input& input) { return input.norm ? "norm, " : ""; }

}  // namespace

OpSummary summarise(const Plan& plan, const Op& op) {
  const auto format_of = [&](const CacheView& view) { return traits(plan.slots[view.slot].format).name; };
  return std::visit(
      Overloaded{
          [](const Embed& embed) {
            return OpSummary{"embed", show(embed.table) + (embed.residual ? ", residual" : "")};
          },
          [](const Linear& linear) {
            const std::string parts = join(linear.parts, [](const Projection& part) {
              return show(part.weight) + (part.bias.empty() ? "" : " + bias");
            });
            return OpSummary{"linear", show_norm(linear.in) + parts + (linear.residual ? ", residual" : "")};
          },
          [](const GatedLinear& gated) {
            return OpSummary{"gated_linear", show_norm(gated.in) + show(gated.gate) + ", " + show(gated.up) +
                                                 show_unless_silu(gated.gating)};
          },
          [](const HeadLinear& linear) {
            return OpSummary{"head_linear",
                             fmt::format("{} like {}", linear.matrices.size(), show(linear.matrices.front()))};
          },
          [&](const Combine& combine) {
            return OpSummary{"combine", show(combine, plan[combine.out].width)};
          },
          [&](const Route& route) {
            return OpSummary{"route", show(route, plan[route.logits].width)};
          },
          [](const Experts& experts) {
            return OpSummary{"experts",
                             fmt::format("{}{} like {}{}, {}{}", show_norm(experts.in), experts.count(),
                                         experts.has_gate() ? show(experts.gate) + ", " : "", show(experts.up),
                                         show(experts.down) + show_unless_silu(experts.gating),
                                         experts.residual ? ", residual" : "")};
          },
          [&](const RopeAndStore& store) {
            if (!store.stores) return OpSummary{"rope_and_store", show(store.heads) + ", queries only"};
            return OpSummary{"rope_and_store",
                             fmt::format("{}{}, keys {}, values {}", store.query_norm ? "norm, " : "",
                                         show(store.heads), format_of(store.keys), format_of(store.values))};
          },
          [](const Attention& attention) {
            return OpSummary{"attention",
                             show(attention.heads) +
                                 (attention.window > 0 ? fmt::format(", window {}", attention.window) : "") +
                                 (attention.blocks ? ", chosen blocks" : "") +
                                 (attention.visibility == Visibility::Causal ? "" : ", bidirectional") +
                                 (attention.visibility == Visibility::Image ? " in images" : "")};
          },
          [&](const RopeAndStoreLatent& store) {
            return OpSummary{"store_latent", fmt::format("{} {}", store.keys.width, format_of(store.keys))};
          },
          [](const ShortConvolution& convolution) {
            return OpSummary{"convolution", fmt::format("{} taps", convolution.taps.size())};
          },
          [](const GatedDelta& delta) {
            return OpSummary{"gated_delta", fmt::format("{} heads of {}x{}", delta.heads.values, delta.heads.key_size,
                                                        delta.heads.value_size)};
          },
          [](const SelectiveScan& scan) {
            return OpSummary{"selective_scan", fmt::format("{} heads of {}x{}", scan.heads.heads, scan.heads.state_size,
                                                           scan.heads.size)};
          },
          [](const NgramEmbed& embed) {
            return OpSummary{"ngram_embed", fmt::format("{} heads, up to {} tokens, {}", embed.hash.heads.size(),
                                                        embed.hash.order(), show(embed.table.front()))};
          },
          [&](const MixStreams& mix) {
            return OpSummary{"mix_streams",
                             fmt::format("{} of {}", plan[mix.in].width / plan[mix.out].width, plan[mix.out].width)};
          },
          [](const SpreadStreams& spread) {
            return OpSummary{"spread_streams",
                             std::string(spread.gates ? "gated" : "copies") + (spread.residual ? ", residual" : "")};
          },
          [](const MatchStreams&) { return OpSummary{"match_streams"}; },
          [](const StoreBlockKeys& store) {
            return OpSummary{"store_block_keys",
                             fmt::format("{} heads of {}", store.indexer.heads, store.indexer.size)};
          },
          [&](const SelectBlocks& select) {
            return OpSummary{"select_blocks",
                             fmt::format("{} of {} positions", plan[select.out].width, select.indexer.block)};
          },
          [](const Hadamard& transform) {
            return OpSummary{"hadamard", fmt::format("order {}", transform.order)};
          },
          [](const Pool& pool) {
            return OpSummary{"pool", show(pool.kind)};
          },
          [&](const BlockConvolution& convolution) {
            return OpSummary{"convolution", fmt::format("{} taps, within a block",
                                                        convolution.taps.size() / plan[convolution.in].width)};
          },
          [](const Candidates& candidates) {
            return OpSummary{"candidates", fmt::format("best {}", candidates.count)};
          },
          [](const SelectRows&) { return OpSummary{"select_rows"}; },
          [](const Feed& feed) {
            return OpSummary{"feed", fmt::format("port {}", feed.port)};
          },
          [&](const Emit& emit) {
            return OpSummary{"emit", plan.ports[emit.port].to_host ? "to the host" : fmt::format("port {}", emit.port)};
          },
          [&](const Splice& splice) {
            return OpSummary{"splice",
                             fmt::format("{} from the host{}", plan[splice.out].width, splice.adds ? ", added" : "")};
          },
          [&](const Copy& copy) {
            return OpSummary{"copy", fmt::format("{} x {}{}", copy.group, plan[copy.in].width,
                                                 copy.bounds == Bounds{} ? "" : ", clamped")};
          },
          [&](const Deliver& deliver) {
            return OpSummary{"deliver", fmt::format("{} to the host", plan[deliver.in].width)};
          },
          [&](const Sample&) {
            return OpSummary{"sample", fmt::format("{} tokens", plan.vocabulary())};
          },
      },
      op);
}

}  // namespace sluice::cli
