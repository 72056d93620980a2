#pragma once

// The parts that the Gemma families share.

#include "models/family.h"
#include "models/reader.h"
#include "plan/builder.h"

namespace sluice::models::gemma {

constexpr Gating kGelu{Activation::Gelu};
constexpr int kGlobalPeriod = 6;

Rope global_rope(Reader& model, const Heads& heads);

// The embeddings times sqrt(width). It also refuses the settings that no Gemma family implements.
Value embed(PlanBuilder& plan, Reader& model);

// Gemma has a norm on both sides of each block, so post_attention_layernorm is not the feed-forward's.
Renames layer_weights(Renames further = {});

// x + norm(output(mixed))
Value add_attention(PlanBuilder& plan, const Layer& layer, Value x, Value mixed);

// down(gelu(gate(norm(x))) * up(norm(x)))
Value feed_forward(PlanBuilder& plan, const Layer& layer, Value x);

// The logits, with any soft cap.
Value head(PlanBuilder& plan, Reader& model, Value x);

}  // namespace sluice::models::gemma
