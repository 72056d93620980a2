#include "backend/checkup/trials.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "backend/checkup/noise.h"

namespace sluice::checkup {
namespace {

constexpr int kWidth = 512;
constexpr int kHidden = 256;
constexpr std::array kCommonFormats{Format::Q4_K, Format::Q6_K, Format::Q8_0, Format::F16};

// A plan in the making.
struct Draft : PlanBuilder {
  using PlanBuilder::PlanBuilder;

  Value input(int width, float scale = 1) { return embed(noise.table(*this, kVocabulary, width, scale)); }
  Weight matrix(Format format, int rows, int columns) { return noise.matrix(*this, format, rows, columns); }
  Plan showing(Value value) { return std::move(*this).finish(select_rows(value)); }

  Noise noise;
};

Plan products(Format format) {
  Draft plan;
  const Input in = plan.norm(plan.input(kWidth), plan.noise.norm(kWidth));
  const Weight gate = plan.matrix(format, kHidden, kWidth);
  const Value hidden = plan.gated_linear(in, gate, plan.matrix(format, kHidden, kWidth));  // [tokens, hidden]
  return plan.showing(plan.linear({hidden}, {{plan.matrix(format, kWidth, kHidden)}}));
}

// The router's logits come from a table, so that no rounding can change a choice.
Plan experts(Format format) {
  constexpr int kExperts = 6;
  Draft plan;
  const auto matrices = [&](int rows, int columns) {
    ExpertWeights all;
    for (int expert = 0; expert < kExperts; ++expert) all.matrices.push_back(plan.matrix(format, rows, columns));
    return all;
  };
  const Input in = plan.norm(plan.input(kHidden), plan.noise.norm(kHidden));
  const Value routes = plan.route(plan.input(kExperts, 3), {.used = 2, .renormalize = true});
  ExpertWeights gate = matrices(kHidden, kHidden);
  ExpertWeights up = matrices(kHidden, kHidden);
  return plan.showing(plan.experts(in, routes, std::move(gate), std::move(up), matrices(kHidden, kHidden)));
}

Rope rope_of(int turned) {
  Rope rope;
  for (int pair = 0; pair < turned / 2; ++pair)
    rope.frequencies.push_back(std::pow(1e4F, -2 * static_cast<float>(pair) / static_cast<float>(turned)));
  return rope;
}

Plan attention(int size, Format cache, int window) {
  Draft plan(cache, cache);
  const Heads heads{.queries = 8, .kv = 2, .size = size};
  const Value qkv = plan.input((heads.queries + 2 * heads.kv) * size);
  const Retention retention{window > 0 ? Retention::Rule::Window : Retention::Rule::All, window};
  const HeadNorms norms{plan.noise.norm(size), plan.noise.norm(size)};
  const Queries queries = plan.rope_and_store(qkv, heads, rope_of(size), plan.kv_cache(heads, retention), norms);
  return plan.showing(plan.attention(queries, {.sinks = plan.noise.values(window > 0 ? heads.queries : 0)}));
}

Plan latent_attention() {
  constexpr int kLatent = 512;
  constexpr int kTurned = 64;
  Draft plan;
  const Value queries = plan.input(4 * (kLatent + kTurned));
  const Value latent = plan.input(kLatent + kTurned);
  return plan.showing(
      plan.attention(plan.rope_and_store_latent(queries, latent, plan.noise.norm(kLatent), rope_of(kTurned))));
}

Value convolved(Draft& plan, int width) {
  std::vector<std::vector<float>> taps(4);
  for (std::vector<float>& tap : taps) tap = plan.noise.values(width);
  return plan.short_convolution(plan.input(width), std::move(taps));
}

Plan delta_net() {
  constexpr DeltaHeads kHeads{.keys = 2, .values = 4, .key_size = 128, .value_size = 128};
  Draft plan;
  const Value gates = plan.input(2 * kHeads.values);
  const Value gate = plan.input(kHeads.values * kHeads.value_size);
  const Value qkv = convolved(plan, 2 * kHeads.keys * kHeads.key_size + kHeads.values * kHeads.value_size);
  const Value mixed = plan.gated_delta(qkv, gates, kHeads, plan.noise.values(kHeads.values, 0.04F, -0.05F));
  return plan.showing(plan.combine(mixed, {.norm = plan.noise.norm(kHeads.value_size), .gate = gate}));
}

Plan mamba() {
  constexpr ScanHeads kHeads{.heads = 4, .size = 64, .groups = 2, .state_size = 128};
  Draft plan;
  const Value steps = plan.input(kHeads.heads);
  const Value in = convolved(plan, kHeads.heads * kHeads.size + 2 * kHeads.groups * kHeads.state_size);
  std::vector<float> rates = plan.noise.values(kHeads.heads, 0.04F, -0.05F);
  return plan.showing(plan.selective_scan(in, steps, kHeads, std::move(rates), plan.noise.values(kHeads.heads)));
}

Plan sampling() {
  Draft plan;
  return plan.showing(plan.input(5000, 4));
}

void add_format(std::vector<Trial>& trials, Format format) {
  const std::string name(traits(format).name);
  trials.push_back({"products", name, [=] { return products(format); }});
  trials.push_back({"experts", name, [=] { return experts(format); }});
}

void add_attention(std::vector<Trial>& trials, int size, Format cache, int window = 0) {
  const std::string name = fmt::format("{} heads of {}{}", traits(cache).name, size, window > 0 ? " in a window" : "");
  trials.push_back({"attention", name, [=] { return attention(size, cache, window); }});
}

}  // namespace

std::vector<Trial> all_trials() {
  std::vector<Trial> trials;
  for (const Format format : kCommonFormats) add_format(trials, format);
  for (const Format cache : {Format::F16, Format::Q8_0, Format::Q4_0}) {
    for (const int size : {128, 256}) add_attention(trials, size, cache);
  }
  trials.push_back({"recurrent", "DeltaNet", delta_net});
  trials.push_back({"sampling", "top-k, top-p and min-p", sampling, /*draws=*/true});
  add_attention(trials, 64, Format::F16, 100);
  add_attention(trials, 128, Format::BF16);
  add_attention(trials, 512, Format::F16);
  trials.push_back({"attention", "latent", latent_attention});
  trials.push_back({"recurrent", "Mamba-2", mamba});
  for (const FormatTraits& each : all_formats()) {
    if (std::ranges::count(kCommonFormats, each.format) == 0) add_format(trials, each.format);
  }
  return trials;
}

// Each layer begins a row further into the same bytes, so that no back end takes two for one matrix.
Plan timed_plan(int width, int hidden, int layers) {
  Draft plan;
  const Weight wide = plan.matrix(Format::Q4_K, hidden + 2 * layers, width);
  const Weight narrow = plan.matrix(Format::Q4_K, width + layers, hidden);
  const auto rows = [](Weight weight, int first, int count) {
    weight.data = weight.row(first);
    weight.rows = count;
    return weight;
  };
  Value x = plan.input(width);  // [tokens, width]
  for (int layer = 0; layer < layers; ++layer) {
    const Input in = plan.norm(x, plan.noise.norm(width));
    const Value gated = plan.gated_linear(in, rows(wide, 2 * layer, hidden), rows(wide, 2 * layer + 1, hidden));
    x = plan.linear({gated}, {{rows(narrow, layer, width)}}, {.residual = x});
  }
  return plan.showing(x);
}

}  // namespace sluice::checkup
