// What the two sampling shaders share. backend/sampling.h defines a draw.

#include "reduce.glsl"

const uint kChunkTokens = 256;
const float kDropped = kLowest;
const uint kDraws = 1, kKeepsLogits = 2, kDrawsLast = 4, kXtcStrikes = 8;

// As mailbox.cpp writes it. The lists are indices into the description's words, and 0 where there is none.
struct Output {
  uvec2 mixed_seed;
  uint position;
  uint sequence;
  uint flags;
  uint top_k;
  float temperature;
  float top_p;
  float min_p;
  float repeat_penalty;
  float frequency_penalty;
  float presence_penalty;
  uint recent;
  uint recent_count;
  uint biases;
  uint bias_count;
  uint mask;
  uint tallies;  // three words each: token, count, deduction
  uint tally_count;
  float top_n_sigma;
  float typical_p;
  float xtc_threshold;
  uint unused[2];
};
layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer Outputs { Output at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) coherent buffer SharedWords { uint at[]; };

layout(push_constant, std430) uniform Arguments {
  Outputs outputs;
  Words description;
  Words last_drawn;
  Floats logits;
  Floats4 summaries;  // of each chunk: its best score and that token, its largest logit, and its sum of
                      // exp(logit - largest), which is negative if one of the model's logits is not finite
  SharedWords candidates;
  Floats kept_logits;  // in the host's memory, as are the results
  Words2 results;
  uint vocabulary;
  uint gap_begin;  // the tokens that are not scored, in whole chunks
  uint gap_end;
}
args;

bool cuts(Output draw) {
  if ((draw.flags & kDraws) == 0) return false;
  if (draw.typical_p < 1 || (draw.flags & kXtcStrikes) != 0) return true;
  return draw.temperature > 0 && (draw.top_k > 0 || draw.top_p < 1 || draw.min_p > 0 || draw.top_n_sigma > 0);
}

uvec2 times(uvec2 a, uvec2 b) {
  uvec2 product;
  umulExtended(a.x, b.x, product.y, product.x);
  return uvec2(product.x, product.y + a.x * b.y + a.y * b.x);
}

uvec2 folded(uvec2 bits, uint shift) { return bits ^ uvec2(bits.x >> shift | bits.y << 32 - shift, bits.y >> shift); }

float noisy_score(Output draw, float logit, uint token) {
  uvec2 bits = advanced(draw.mixed_seed ^ uvec2(token, draw.position), 0x7f4a7c15u) + uvec2(0, 0x9e3779b9u);
  bits = times(folded(bits, 30), uvec2(0x1ce4e5b9u, 0xbf58476du));
  bits = times(folded(bits, 27), uvec2(0x133111ebu, 0x94d049bbu));
  const float noise = (float(folded(bits, 31).y >> 9) + 0.5) / 8388608;
  // Winners have noise near 1, where the built-in logarithm has few right digits.
  precise float rest = 1 - noise;
  const float wait =
      rest < 0.0625 ? rest * (1 + rest * (0.5 + rest * (1.0 / 3 + rest * (0.25 + rest * 0.2)))) : -log(noise);
  return max(logit / draw.temperature - log(wait), -3e38);
}

// A score and its token, which F32 holds exactly. Among equals the lowest id wins.
vec2 better(vec2 a, vec2 b) { return b.x > a.x || b.x == a.x && b.y < a.y ? b : a; }

vec2 group_best(vec2 own) {
  const float score = group_max(own.x);
  return vec2(score, -group_max(own.x == score ? -own.y : kLowest));
}
