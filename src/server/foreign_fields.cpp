#include "server/foreign_fields.h"

#include <fmt/core.h>

#include <array>

#include "server/json.h"

namespace sluice::server {
namespace {

struct ForeignField {
  std::string_view name;
  std::string_view neutral;  // JSON
  std::string_view reason;
};

constexpr std::string_view kNoSampler = "there is no such sampler";
constexpr std::string_view kUseSchema = "use a JSON schema";
constexpr std::string_view kUseBias = "use `logit_bias`";
constexpr std::string_view kUseTokenize = "use /tokenize, or the `id` in each log-probability";
constexpr std::string_view kTextOnly = "this server writes text only";
constexpr std::string_view kTemplateTags = "reasoning is closed with the template's own tag";
constexpr std::string_view kNeverCut = "a prompt is never cut";
constexpr std::string_view kHosted = "only the API's own service has it";

constexpr auto kRefused = std::to_array<ForeignField>({
    // OpenAI and Anthropic
    {"audio", "null", kTextOnly},
    {"modalities", R"(["text"])", kTextOnly},
    {"functions", "[]", "send `tools`, which replaced it"},
    {"moderation", "null", kHosted},
    {"container", "null", kHosted},
    // llama.cpp
    {"grammar", R"("")", kUseSchema},
    {"mirostat", "0", kNoSampler},
    {"dynatemp_range", "0", kNoSampler},
    {"tfs_z", "1", kNoSampler},
    {"top_a", "0", kNoSampler},
    {"smoothing_factor", "0", kNoSampler},
    {"lora", "[]", "there are no adapters; merge one into the model"},
    {"post_sampling_probs", "false", "log-probabilities are the model's own"},
    {"preserved_tokens", "[]", "control tokens are never part of a reply's text"},
    {"reasoning_budget_message", R"("")", "start the server with --reasoning-budget-message"},
    {"reasoning_budget_start_tag", R"("")", kTemplateTags},
    {"reasoning_budget_end_tag", R"("")", kTemplateTags},
    {"reasoning_budget_end_tags", "[]", kTemplateTags},
    {"image_data", "[]", "send images as parts of a chat message"},
    // vLLM
    {"use_beam_search", "false", "there is no beam search"},
    {"min_tokens", "0", "use `ignore_eos`"},
    {"allowed_token_ids", "[]", kUseBias},
    {"bad_words", "[]", kUseBias},
    {"logits_processors", "[]", kUseBias},
    {"repetition_detection", "null", "use the penalties"},
    {"guided_choice", "[]", kUseSchema},
    {"guided_regex", R"("")", kUseSchema},
    {"guided_grammar", R"("")", kUseSchema},
    {"guided_whitespace_pattern", R"("")", "white space in JSON is the model's choice"},
    {"structural_tag", R"("")", kUseSchema},
    {"include_stop_str_in_output", "false", "no part of a stop string is sent"},
    {"skip_special_tokens", "true", "control tokens are never part of a reply's text"},
    {"truncate_prompt_tokens", "null", kNeverCut},
    {"prompt_logprobs", "null", "use `echo` with `logprobs` on /v1/completions"},
    {"prompt_embeds", "null", "a prompt is text or ids"},
    {"return_token_ids", "false", kUseTokenize},
    {"return_tokens_as_token_ids", "false", kUseTokenize},
    {"chat_template", R"("")", "start the server with --chat-template-file"},
    {"documents", "[]", "put them in a message"},
    {"kv_transfer_params", "{}", "the cache stays on this server"},
    {"vllm_xargs", "{}", "there are no plug-ins"},
});

// vLLM's, Cohere's and Voyage's, for embeddings and reranking. To cut a text at the context changes none that is taken.
constexpr auto kRefusedInPooling = std::to_array<ForeignField>({
    {"truncate_prompt_tokens", "-1", kNeverCut},
    {"max_tokens_per_query", "0", kNeverCut},
    {"max_tokens_per_doc", "0", kNeverCut},
    {"add_special_tokens", "true", "a text always gets the model's start and end tokens"},
    {"instruction", "null", "put it in the text"},
    {"chat_template_kwargs", "{}", "put it in the text"},
    {"embed_dtype", R"("float32")", "vectors are F32"},
    {"output_dtype", R"("float")", "vectors are F32"},
    {"rank_fields", R"(["text"])", "only a document's `text` is scored"},
    {"endianness", R"("native")", "vectors are little-endian"},
});

// Agents send these unasked, so a refusal would lock them out.
constexpr auto kWarnedOf = std::to_array<ForeignField>({
    {"web_search_options", "null", kHosted},
    {"mcp_servers", "[]", "this server connects to no other"},
    {"context_management", "[]", "the history is read as it was sent"},
    {"verbosity", R"("medium")", "say in a message how much to write"},
});

bool is_neutral(const Field& field, std::string_view neutral) { return !field || field.json() == Json::parse(neutral); }

}  // namespace

void refuse_unless_neutral(const Field& field, std::string_view neutral, std::string_view remedy) {
  if (!is_neutral(field, neutral)) field.refuse(fmt::format("is not supported: {}", remedy));
}

void check_foreign_pooling_fields(const Field& body) {
  for (const ForeignField& each : kRefusedInPooling) refuse_unless_neutral(body[each.name], each.neutral, each.reason);
}

void check_foreign_fields(const Field& body, Warnings& warnings) {
  for (const ForeignField& each : kRefused) refuse_unless_neutral(body[each.name], each.neutral, each.reason);
  if (body["adaptive_target"].number() >= 0) refuse_unless_neutral(body["adaptive_target"], "-1", kNoSampler);

  if (body["min_keep"].integer() > 1)
    body["min_keep"].refuse("is not supported: each sampler keeps one token at least");
  if (body["best_of"].integer() > body["n"].integer().value_or(1)) body["best_of"].refuse("is not supported: use `n`");

  for (const ForeignField& each : kWarnedOf) {
    const bool in_text = each.name == "verbosity" && body["text"].is_object();  // as Responses has it
    if (!is_neutral((in_text ? body["text"] : body)[each.name], each.neutral)) {
      warnings.add(fmt::format("`{}` has no effect: {}", each.name, each.reason));
    }
  }
}

}  // namespace sluice::server
