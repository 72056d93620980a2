#include "server/sampling_fields.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice::server {
namespace {

constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopBytes = 1024;
constexpr size_t kMaxStopTokens = 1024;

void read_sampler(const Field& body, Request& request) {
  SamplerSettings& sampler = request.sampler;
  const auto read = [&](const char* name, float& setting) { setting = body[name].number().value_or(setting); };
  read("temperature", sampler.temperature);
  read("top_p", sampler.top_p);
  read("min_p", sampler.min_p);
  read("typical_p", sampler.typical_p);
  read("top_n_sigma", sampler.top_n_sigma);
  read("xtc_probability", sampler.xtc_probability);
  read("xtc_threshold", sampler.xtc_threshold);
  read("repetition_penalty", sampler.repeat_penalty);
  read("repeat_penalty", sampler.repeat_penalty);
  read("frequency_penalty", sampler.frequency_penalty);
  read("presence_penalty", sampler.presence_penalty);
  sampler.top_k = body["top_k"].integer().value_or(sampler.top_k);
  if (sampler.top_k == -1) sampler.top_k = 0;
  if (const Field seed = body["seed"]) sampler.seed = seed.integer() == -1 ? random_seed() : *seed.bits();
  request.penalty_window = body["repeat_last_n"].integer().value_or(request.penalty_window);

  DrySettings& dry = request.dry;
  read("dry_multiplier", dry.multiplier);
  read("dry_base", dry.base);
  dry.allowed_length = body["dry_allowed_length"].integer().value_or(dry.allowed_length);
  dry.window = body["dry_penalty_last_n"].integer().value_or(dry.window);
  if (const Field breakers = body["dry_sequence_breakers"]) {
    dry.breakers.clear();
    for (const Field& breaker : breakers.items()) dry.breakers.push_back(breaker.string());
  }
}

struct Sampler {
  char letter;
  std::string_view name;
  std::string_view other_name;
  bool (*turn_off)(Request&);  // returns whether it was on
};

template <class T>
bool reset(T& setting, T off) {
  return std::exchange(setting, off) != off;
}

// As llama.cpp names them, in the order in which they run.
constexpr auto kSamplers = std::to_array<Sampler>({
    {'e', "penalties", "",
     [](Request& request) {
       const bool was_on = request.sampler.penalises();
       request.sampler.repeat_penalty = 1;
       request.sampler.frequency_penalty = request.sampler.presence_penalty = 0;
       return was_on;
     }},
    {'d', "dry", "", [](Request& request) { return reset(request.dry.multiplier, 0.0F); }},
    {'s', "top_n_sigma", "top-n-sigma",
     [](Request& request) { return std::exchange(request.sampler.top_n_sigma, 0.0F) > 0; }},
    {'k', "top_k", "top-k", [](Request& request) { return reset(request.sampler.top_k, 0); }},
    {'y', "typ_p", "typical_p", [](Request& request) { return reset(request.sampler.typical_p, 1.0F); }},
    {'p', "top_p", "top-p", [](Request& request) { return reset(request.sampler.top_p, 1.0F); }},
    {'m', "min_p", "min-p", [](Request& request) { return reset(request.sampler.min_p, 0.0F); }},
    {'x', "xtc", "", [](Request& request) { return reset(request.sampler.xtc_probability, 0.0F); }},
    {'t', "temperature", "temp", [](Request& request) { return reset(request.sampler.temperature, 1.0F); }},
});

// `samplers` is a list of names, or a string of letters. Those that it leaves out are off.
void choose_samplers(const Field& field, Request& request, Warnings& warnings) {
  std::vector<std::string> names;
  if (field.is_string()) {
    for (const char letter : field.string().substr(0, 2 * kSamplers.size() + 1)) names.emplace_back(1, letter);
  } else {
    for (const Field& item : field.items()) names.push_back(item.string());
  }

  if (names.size() > 2 * kSamplers.size()) field.refuse("names too many samplers");

  std::array<bool, kSamplers.size()> named{};
  const Sampler* last_on = nullptr;
  for (const std::string& name : names) {
    if (name == "infill" || name == "i") {  // which editors' plug-ins always ask for
      warnings.add("the `infill` sampler has no effect: there is no such sampler");
      continue;
    }
    const auto* sampler = std::ranges::find_if(kSamplers, [&](const Sampler& each) {
      return !name.empty() && (name == each.name || name == each.other_name || name == std::string{each.letter});
    });
    if (sampler == kSamplers.end()) field.refuse(fmt::format("names {}, and there is no such sampler", name));
    named[sampler - kSamplers.begin()] = true;
    if (Request trial = request; !sampler->turn_off(trial)) continue;
    if (last_on != nullptr && last_on >= sampler) {
      field.refuse(fmt::format("has {} after {}, and the samplers' order is fixed", sampler->name, last_on->name));
    }
    last_on = sampler;
  }
  for (size_t index = 0; index < kSamplers.size(); ++index) {
    if (!named[index]) kSamplers[index].turn_off(request);
  }
}

// {"ID": BIAS} or, as llama.cpp also takes, [[ID, BIAS]]. Text may stand for its ids, and false for a ban.
std::vector<LogitBias> read_biases(const Field& field, const Tokenizer& tokenizer) {
  std::vector<LogitBias> biases;
  const auto add = [&](const std::vector<Token>& tokens, const Field& value) {
    const bool banned = value.is_boolean() && value.boolean() == false;
    for (const Token token : tokens) biases.push_back({token, banned ? -INFINITY : value.number().value_or(0)});
    if (biases.size() > kMaxLogitBiases) field.refuse(fmt::format("has more than {} tokens", kMaxLogitBiases));
  };
  const auto encode = [&](const std::string& text) { return tokenizer.encode(text, {.add_special = false}); };

  if (field.is_array()) {
    for (const Field& item : field.items()) {
      const std::vector<Field> pair = item.items();
      if (pair.size() != 2) item.refuse("must be a token and its bias");
      add(pair[0].is_string() ? encode(pair[0].string()) : std::vector{pair[0].integer().value_or(-1)}, pair[1]);
    }
    return biases;
  }
  for (const Field& member : field.members()) {
    const std::string& key = member.key();
    Token token = -1;
    const bool is_id = std::from_chars(key.data(), key.data() + key.size(), token).ptr == key.data() + key.size();
    add(is_id ? std::vector{token} : encode(key), member);
  }
  return biases;
}

}  // namespace

void read_sampling(const Field& body, const Tokenizer& tokenizer, Request& request, Warnings& warnings) {
  read_sampler(body, request);
  if (body["samplers"]) choose_samplers(body["samplers"], request, warnings);
  if (const Field biases = body["logit_bias"]) request.biases = read_biases(biases, tokenizer);

  for (const char* name : {"n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens"}) {
    if (const int most = body[name].integer().value_or(-1); most != -1) request.max_tokens = most;
  }
  if (body["prompt_cache_options"]["prewarm"].boolean() == true) request.max_tokens = 0;
  const std::vector<Field> stop_tokens = body["stop_token_ids"].items();
  if (stop_tokens.size() > kMaxStopTokens)
    body["stop_token_ids"].refuse(fmt::format("may have {} ids", kMaxStopTokens));
  for (const Field& token : stop_tokens) request.stop_tokens.push_back(token.integer_in(0, tokenizer.size() - 1));
}

std::vector<std::string> read_stop_strings(const Field& body) {
  std::vector<std::string> stops;
  for (const Field& field : {body["stop"], body["stop_sequences"]}) {
    for (const Field& stop : field.is_string() ? std::vector{field} : field.items()) {
      stops.push_back(stop.string());
      if (stops.size() > kMaxStopStrings || stops.back().size() > kMaxStopBytes) {
        field.refuse(fmt::format("may have {} strings of up to {} bytes", kMaxStopStrings, kMaxStopBytes));
      }
    }
  }
  return stops;
}

Json sampling_json(const Request& request) {
  const SamplerSettings& sampler = request.sampler;
  const int max_tokens = request.max_tokens == kUnlimited ? -1 : request.max_tokens;
  return {{"temperature", number(sampler.temperature)},
          {"top_k", sampler.top_k},
          {"top_p", number(sampler.top_p)},
          {"min_p", number(sampler.min_p)},
          {"typical_p", number(sampler.typical_p)},
          {"top_n_sigma", number(sampler.top_n_sigma)},
          {"xtc_probability", number(sampler.xtc_probability)},
          {"xtc_threshold", number(sampler.xtc_threshold)},
          {"dry_multiplier", number(request.dry.multiplier)},
          {"dry_base", number(request.dry.base)},
          {"dry_allowed_length", request.dry.allowed_length},
          {"dry_penalty_last_n", request.dry.window},
          {"dry_sequence_breakers", request.dry.breakers},
          {"repeat_penalty", number(sampler.repeat_penalty)},
          {"repeat_last_n", request.penalty_window},
          {"frequency_penalty", number(sampler.frequency_penalty)},
          {"presence_penalty", number(sampler.presence_penalty)},
          {"max_tokens", max_tokens},
          {"n_predict", max_tokens}};
}

}  // namespace sluice::server
