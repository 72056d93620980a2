#include "server/openai.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/model.h"
#include "server/model_routes.h"

namespace sluice::server {
namespace {

// JSON has no minus infinity, and this is what OpenAI writes for it.
constexpr float kLeastLogprob = -9999;

Json finish_reason(const Choice& choice) {
  if (!choice.ending) return nullptr;
  return choice.was_cut_off() ? "length" : choice.ending == Ending::ToolCalls ? "tool_calls" : "stop";
}

Json completed(Json members, const Choice& choice) {
  return merged(std::move(members), {{"index", choice.index}, {"finish_reason", finish_reason(choice)}});
}

}  // namespace

Json timings(const Choice& choice) {
  const Usage& usage = choice.usage;
  const auto ratio = [](double amount, double unit) {
    return number(static_cast<float>(unit > 0 ? amount / unit : 0));
  };
  const int computed = usage.prompt_tokens - usage.cached_tokens;
  const int timed = std::max(0, usage.generated_tokens - 1);  // the first token's time is the prompt's
  return {{"cache_n", usage.cached_tokens},
          {"prompt_n", computed},
          {"prompt_ms", ratio(usage.prompt_seconds(), 1e-3)},
          {"prompt_per_token_ms", ratio(1e3 * usage.prompt_seconds(), computed)},
          {"prompt_per_second", ratio(computed, usage.prompt_seconds())},
          {"predicted_n", choice.generated},
          {"predicted_ms", ratio(usage.generation_seconds(), 1e-3)},
          {"predicted_per_token_ms", ratio(1e3 * usage.generation_seconds(), timed)},
          {"predicted_per_second", ratio(timed, usage.generation_seconds())},
          {"draft_n", usage.drafted_tokens},
          {"draft_n_accepted", usage.accepted_tokens}};
}

Json prompt_progress(const Choice& choice) {
  const Usage& usage = choice.usage;
  return {{"total", usage.prompt_tokens},
          {"cache", usage.cached_tokens},
          {"processed", usage.prompt_done},
          {"time_ms", std::lround(1e3 * seconds_between(usage.started, Clock::now()))}};
}

Json logprob_list(const Job& job, Tokens tokens) {
  const Tokenizer& tokenizer = job.call().service.model.tokenizer();
  const auto entry = [&](const auto& each) -> Json {
    const std::string_view bytes = tokenizer.bytes(each.token);
    return {{"id", each.token},
            {"token", bytes},
            {"logprob", number(std::max(each.logprob, kLeastLogprob))},
            {"bytes", array_of(bytes, [](unsigned char byte) { return int{byte}; })}};
  };
  return array_of(tokens, [&](const GeneratedToken& generated) -> Json {
    return merged(entry(generated), {{"top_logprobs", array_of(generated.top, entry)}});
  });
}

ChoicesWriter::ChoicesWriter(Job& job, std::string_view id_prefix, std::string_view whole_type,
                             std::string_view chunk_type)
    : job_(job),
      id_(new_id(id_prefix)),
      whole_type_(whole_type),
      chunk_envelope_(envelope(chunk_type)),
      includes_usage_(job.call().body["stream_options"]["include_usage"].boolean().value_or(false)) {}

Json ChoicesWriter::envelope(std::string_view type) const {
  return {{"id", id_},
          {"object", type},
          {"created", job_.created()},
          {"model", job_.call().service.name},
          {"system_fingerprint", build_info()}};
}

Json ChoicesWriter::usage() const {
  const TokenCounts tokens = job_.counts();
  return {{"prompt_tokens", tokens.prompt},
          {"completion_tokens", tokens.generated},
          {"total_tokens", tokens.prompt + tokens.generated},
          {"prompt_tokens_details", Json{{"cached_tokens", tokens.cached}}},
          {"completion_tokens_details", Json{{"reasoning_tokens", tokens.reasoning}}}};
}

Json ChoicesWriter::chunk(const Choice& choice, Json members) {
  Json chunk = std::exchange(sent_any_, true) ? chunk_envelope_ : job_.with_warnings(chunk_envelope_);
  chunk["choices"] = Json::array({completed(std::move(members), choice)});
  if (includes_usage_) chunk["usage"] = nullptr;
  if (choice.ending || (job_.times_every_chunk() && choice.generated > 0)) chunk["timings"] = timings(choice);
  return chunk;
}

void ChoicesWriter::send_chunk(const Choice& choice, Json members) { job_.send(chunk(choice, std::move(members))); }

void ChoicesWriter::progress(const Choice& choice) {
  job_.send(merged(chunk(choice, empty_choice()), {{"prompt_progress", prompt_progress(choice)}}));
}

void ChoicesWriter::keep_alive() { send_chunk(job_.first_unfinished(), empty_choice()); }

void ChoicesWriter::end() {
  if (includes_usage_) {
    job_.send(merged(chunk_envelope_,
                     {{"choices", Json::array()}, {"usage", usage()}, {"timings", timings(job_.choices()[0])}}));
  }
  job_.send_line("[DONE]");
}

void ChoicesWriter::fail(const ApiError& error) { job_.send(error.body(Dialect::OpenAi)); }

std::string ChoicesWriter::whole() const {
  const auto convert = [&](const Choice& choice) { return completed(whole_choice(choice), choice); };
  return to_text(merged(
      job_.with_warnings(envelope(whole_type_)),
      {{"choices", array_of(job_.choices(), convert)}, {"usage", usage()}, {"timings", timings(job_.choices()[0])}}));
}

}  // namespace sluice::server
