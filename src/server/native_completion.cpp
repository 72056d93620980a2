// llama.cpp's own POST /completion and /infill, which editors' plug-ins use.

#include <algorithm>

#include "base/strings.h"
#include "engine/model.h"
#include "server/foreign_fields.h"
#include "server/infill.h"
#include "server/openai.h"
#include "server/raw_prompts.h"
#include "server/sampling_fields.h"

namespace sluice::server {
namespace {

constexpr size_t kMaxResponseFields = 64;

const char* stop_type(const Choice& choice) {
  if (choice.ending == Ending::EndToken) return "eos";
  return choice.ending == Ending::StopString && !choice.reply().stop_string->empty() ? "word" : "limit";
}

// Those that `paths` name, such as timings/prompt_n, each under its whole path.
Json chosen_members(const Json& all, const std::vector<std::string>& paths) {
  Json chosen = Json::object();
  for (const std::string& path : paths) {
    const Json* value = &all;
    for (const std::string& key : split_list(path, '/')) {
      value = value != nullptr && value->contains(key) ? &value->at(key) : nullptr;
    }
    if (value != nullptr) chosen[path] = *value;
  }
  return chosen;
}

class NativeWriter final : public ReplyWriter {
 public:
  NativeWriter(Job& job, std::vector<std::string> prompts)
      : job_(job), prompts_(std::move(prompts)), returns_tokens_(job.call().body["return_tokens"].boolean() == true) {
    const Field fields = job.call().body["response_fields"];
    for (const Field& path : fields.items()) paths_.push_back(path.string());
    if (paths_.size() > kMaxResponseFields) fields.refuse(fmt::format("may have {} names", kMaxResponseFields));
  }

  void write(const Choice& choice, const ReplyEvent& event, Tokens tokens) override {
    Json chunk = piece(choice, event.text, tokens, true);
    if (job_.times_every_chunk()) chunk["timings"] = timings(choice);
    job_.send(chunk);
  }

  void end_choice(const Choice& choice, Tokens tokens) override {
    if (!tokens.empty()) job_.send(piece(choice, "", tokens, true));
    job_.send(finished(choice, piece(choice, "", {}, true)));
  }

  void progress(const Choice& choice) override {
    job_.send(merged(piece(choice, "", {}, true), {{"prompt_progress", prompt_progress(choice)}}));
  }

  void keep_alive() override { job_.send(piece(job_.first_unfinished(), "", {}, true)); }
  void fail(const ApiError& error) override { job_.send(error.body(Dialect::OpenAi)); }

  std::string whole() const override {
    const Json all = array_of(job_.choices(), [&](const Choice& choice) {
      return finished(choice, piece(choice, choice.reply().content, choice.tokens, returns_tokens_));
    });
    return to_text(all.size() == 1 ? all[0] : all);
  }

 private:
  Json piece(const Choice& choice, std::string_view text, Tokens tokens, bool with_ids) const {
    Json json{{"index", choice.index},
              {"content", text},
              {"tokens", array_of(with_ids ? tokens : Tokens(), [](const GeneratedToken& each) { return each.token; })},
              {"stop", false},
              {"tokens_predicted", choice.generated},
              {"tokens_evaluated", choice.usage.prompt_tokens}};
    if (job_.wants_logprobs() && !tokens.empty()) json["completion_probabilities"] = logprob_list(job_, tokens);
    return json;
  }

  Json finished(const Choice& choice, Json json) const {
    const Request& settings = job_.settings();
    json.update({{"stop", true},
                 {"model", job_.call().service.name},
                 {"prompt", prompts_[choice.index / job_.choices_per_prompt()]},
                 {"generation_settings", merged(sampling_json(settings), {{"seed", settings.sampler.seed}})},
                 {"has_new_line", choice.reply().content.find('\n') != std::string::npos},
                 {"truncated", choice.ending == Ending::FullContext},
                 {"stop_type", stop_type(choice)},
                 {"stopping_word", choice.reply().stop_string.value_or("")},
                 {"tokens_cached", choice.usage.cached_tokens},
                 {"timings", timings(choice)}});
    return job_.with_warnings(paths_.empty() ? json : chosen_members(json, paths_));
  }

  Job& job_;
  const std::vector<std::string> prompts_;
  const bool returns_tokens_;
  std::vector<std::string> paths_;
};

void follow_llama_cpp(Job& job) {
  job.settings().penalty_scope = PenaltyScope::Window;
  job.keep_tokens();
  const Field& body = job.call().body;
  // There, 0 asks for none.
  if (body["logprobs"].is_number() && job.settings().top_logprobs == 0) job.settings().top_logprobs.reset();
  refuse_unless_neutral(body["echo"], "false", "it is for /v1/completions");
  refuse_unless_neutral(body["suffix"], R"("")", "it is for /v1/completions; /infill takes `input_suffix`");
}

}  // namespace

void native_completion(const Call& call) {
  Job job(call);
  follow_llama_cpp(job);
  std::vector<std::string> texts;
  for (const Field& field : list_prompts(call.body["prompt"])) {
    RawPrompt prompt = read_prompt(field, call.service, adds_special_tokens(call.body));
    job.add(prompt.tokens);
    texts.push_back(std::move(prompt.text));
  }
  NativeWriter writer(job, std::move(texts));
  job.run(writer);
}

void infill(const Call& call) {
  const Field& body = call.body;
  Gap gap{.before = body["input_prefix"].string() + body["prompt"].string_or(""),
          .after = body["input_suffix"].string(),
          .in_project = true,
          .add_special = adds_special_tokens(body)};
  for (const Field& file : body["input_extra"].items()) {
    gap.other_files.push_back({file["filename"].string_or("tmp"), file["text"].string()});
  }
  Job job(call);
  follow_llama_cpp(job);
  const std::vector<Token> prompt = infill_prompt(gap, call.service);
  job.end_at(infill_end_tokens(call.service.model));
  job.add(prompt);
  NativeWriter writer(job, {call.service.model.tokenizer().decode(prompt)});
  job.run(writer);
}

}  // namespace sluice::server
