// OpenAI's POST /v1/responses and /v1/responses/input_tokens.

#include <algorithm>
#include <ctime>
#include <optional>
#include <utility>

#include "server/chat_fields.h"
#include "server/openai.h"
#include "server/response_input.h"
#include "text/chat/codec.h"

namespace sluice::server {
namespace {

// A call to anything but a function is an item of its own shape, which cannot be sent in pieces.
Json typed_call(ToolKind kind, const std::string& arguments) {
  if (kind == ToolKind::FreeForm) return {{"type", "custom_tool_call"}, {"input", free_form_input(arguments)}};
  const Json given = Field::parse(arguments).json();
  switch (kind) {
    case ToolKind::Shell: return {{"type", "shell_call"}, {"action", given}};
    case ToolKind::LocalShell:
      return {{"type", "local_shell_call"}, {"action", merged({{"type", "exec"}, {"env", Json::object()}}, given)}};
    case ToolKind::ApplyPatch: {
      const bool has_diff = !given.contains("type") || given["type"] != "delete_file";
      return {{"type", "apply_patch_call"}, {"operation", has_diff ? merged({{"diff", ""}}, given) : given}};
    }
    default: return {{"type", "tool_search_call"}, {"execution", "client"}, {"arguments", given}};
  }
}

// The settings that every snapshot of a response repeats.
Json echoed_settings(const Job& job) {
  const Field& body = job.call().body;
  const auto sent = [&](const char* name, const Json& fallback = {}) -> Json {
    return {name, body[name] ? body[name].json() : fallback};
  };
  return {{"id", new_id("resp_")},
          {"object", "response"},
          {"created_at", job.created()},
          {"model", job.call().service.name},
          {"temperature", number(job.settings().sampler.temperature)},
          {"top_p", number(job.settings().sampler.top_p)},
          {"previous_response_id", nullptr},
          {"store", false},
          {"truncation", "disabled"},
          sent("instructions"),
          sent("max_output_tokens"),
          sent("metadata", Json::object()),
          sent("parallel_tool_calls", true),
          sent("reasoning"),
          sent("text", Json{{"format", Json{{"type", "text"}}}}),
          sent("tool_choice", "auto"),
          sent("tools", Json::array())};
}

class ResponseWriter final : public ReplyWriter {
 public:
  ResponseWriter(Job& job, const Toolbox& toolbox)
      : job_(job),
        toolbox_(toolbox),
        shows_reasoning_(shows_reasoning(job.call().body)),
        settings_(job.with_warnings(echoed_settings(job))) {}

  void begin() override {
    send("response.created", {{"response", snapshot("in_progress")}});
    keep_alive();
  }

  void progress(const Choice& choice) override {
    send("response.in_progress", {{"response", snapshot("in_progress")}, {"prompt_progress", prompt_progress(choice)}});
  }

  void write(const Choice& /*choice*/, const ReplyEvent& event, Tokens tokens) override {
    if (event.kind != Kind::ToolArguments) release_held_call();
    if (event.kind == Kind::Reasoning && !shows_reasoning_) return;
    if (event.kind == Kind::ToolCall) {
      const ToolName tool = toolbox_.find(event.text);
      Item call{Kind::ToolArguments, new_id(tool.kind == ToolKind::FreeForm ? "ctc_" : "fc_"), new_id("call_"), tool};
      if (tool.kind == ToolKind::Function) return open(std::move(call));
      held_call_ = std::move(call);
      return;
    }
    if (held_call_) {
      held_call_->text += event.text;
      return;
    }
    if (items_.empty() || items_.back().kind != event.kind) {
      open({event.kind, new_id(event.kind == Kind::Text ? "msg_" : "rs_")});
    }
    Item& item = items_.back();
    item.text += event.text;
    if (event.kind == Kind::Text) {
      item.tokens.insert(item.tokens.end(), tokens.begin(), tokens.end());
      send_part("response.output_text.delta", {{"delta", event.text}, {"logprobs", logprob_list(job_, tokens)}});
    } else if (event.kind == Kind::Reasoning) {
      send_part("response.reasoning_text.delta", {{"delta", event.text}});
    } else {
      send_item("response.function_call_arguments.delta", {{"delta", event.text}});
    }
  }

  void end_choice(const Choice& choice, Tokens /*tokens*/) override {
    const bool broke_off = choice.reply().unfinished_call.has_value();
    if (broke_off && held_call_) {
      held_call_.reset();
    } else if (broke_off && items_.back().kind == Kind::ToolArguments) {
      items_.pop_back();  // and no event says that it is done, which is what clients act on
    }
    release_held_call();
    if (!items_.empty()) close(items_.back().kind == Kind::ToolArguments ? "completed" : status());
    send(fmt::format("response.{}", status()), {{"response", snapshot(status())}});
  }

  void keep_alive() override { send("response.in_progress", {{"response", snapshot("in_progress")}}); }

  void fail(const ApiError& error) override {
    send("response.failed",
         {{"response", snapshot("failed", Json{{"code", "server_error"}, {"message", error.what()}})}});
  }

  std::string whole() const override { return to_text(snapshot(status())); }

 private:
  using Kind = ReplyEvent::Kind;

  struct Item {
    Kind kind;  // of the events that fill it
    std::string id;
    std::string call_id;
    ToolName tool;
    std::string text;
    std::vector<GeneratedToken> tokens;
    std::string_view status = "in_progress";
  };

  std::string_view status() const { return job_.choices()[0].was_cut_off() ? "incomplete" : "completed"; }

  Json snapshot(std::string_view status, const Json& error = {}) const {
    return merged(settings_,
                  {{"status", status},
                   {"completed_at", status == "completed" ? Json(std::time(nullptr)) : Json()},
                   {"error", error},
                   {"incomplete_details", status == "incomplete" ? Json{{"reason", "max_output_tokens"}} : Json()},
                   {"output", array_of(items_, [&](const Item& item) { return item_json(item); })},
                   {"usage", status == "in_progress" ? Json() : usage()}});
  }

  Json usage() const {
    const TokenCounts tokens = job_.counts();
    return {{"input_tokens", tokens.prompt},
            {"input_tokens_details", Json{{"cached_tokens", tokens.cached}, {"cache_write_tokens", 0}}},
            {"output_tokens", tokens.generated},
            {"output_tokens_details", Json{{"reasoning_tokens", tokens.reasoning}}},
            {"total_tokens", tokens.prompt + tokens.generated}};
  }

  Json part_json(const Item& item) const {
    if (item.kind == Kind::Reasoning) return {{"type", "reasoning_text"}, {"text", item.text}};
    return {{"type", "output_text"},
            {"text", item.text},
            {"annotations", Json::array()},
            {"logprobs", logprob_list(job_, item.tokens)}};
  }

  Json item_json(const Item& item) const {
    Json json = Json{{"id", item.id}, {"status", item.status}};
    if (item.kind != Kind::ToolArguments) {
      json["content"] = item.text.empty() ? Json::array() : Json::array({part_json(item)});
      if (item.kind == Kind::Text) return merged(json, {{"type", "message"}, {"role", "assistant"}});
      return merged(json, {{"type", "reasoning"}, {"summary", Json::array()}});
    }
    json["call_id"] = item.call_id;
    const ToolKind kind = item.tool.kind;
    if (kind == ToolKind::Function || kind == ToolKind::FreeForm) json["name"] = item.tool.name;
    if (!item.tool.space.empty()) json["namespace"] = item.tool.space;
    if (kind == ToolKind::Function) return merged(json, {{"type", "function_call"}, {"arguments", item.text}});
    json.update(typed_call(kind, item.text));
    if (kind == ToolKind::FreeForm && item.status == "in_progress") json["input"] = "";  // a delta brings it
    return json;
  }

  void release_held_call() {
    if (held_call_) open(*std::exchange(held_call_, std::nullopt));
  }

  void open(Item item) {
    close("completed");
    send("response.output_item.added", {{"output_index", items_.size()}, {"item", item_json(item)}});
    const Item& opened = items_.emplace_back(std::move(item));
    if (opened.kind != Kind::ToolArguments) send_part("response.content_part.added", {{"part", part_json(opened)}});
  }

  void close(std::string_view status) {
    if (items_.empty() || items_.back().status != "in_progress") return;
    Item& item = items_.back();
    item.status = status;
    if (item.kind == Kind::Text) {
      send_part("response.output_text.done", {{"text", item.text}, {"logprobs", logprob_list(job_, item.tokens)}});
    } else if (item.kind == Kind::Reasoning) {
      send_part("response.reasoning_text.done", {{"text", item.text}});
    } else if (item.tool.kind == ToolKind::FreeForm) {
      const std::string input = free_form_input(item.text);
      send_item("response.custom_tool_call_input.delta", {{"delta", input}});
      send_item("response.custom_tool_call_input.done", {{"input", input}});
    } else if (item.tool.kind == ToolKind::Function) {
      send_item("response.function_call_arguments.done", {{"name", item.tool.name}, {"arguments", item.text}});
    }
    if (item.kind != Kind::ToolArguments) send_part("response.content_part.done", {{"part", part_json(item)}});
    send("response.output_item.done", {{"output_index", items_.size() - 1}, {"item", item_json(item)}});
  }

  // About the last item's one part, the last item, or the whole.
  void send_part(std::string_view type, const Json& members) {
    send_item(type, merged({{"content_index", 0}}, members));
  }
  void send_item(std::string_view type, const Json& members) {
    send(type, merged({{"item_id", items_.back().id}, {"output_index", items_.size() - 1}}, members));
  }
  void send(std::string_view type, const Json& members) {
    Json event = merged({{"type", type}, {"sequence_number", events_++}}, members);
    const Choice& choice = job_.choices()[0];
    if (job_.times_every_chunk() && choice.generated > 0) event["timings"] = timings(choice);
    job_.send(type, event);
  }

  Job& job_;
  const Toolbox& toolbox_;
  const bool shows_reasoning_;
  const Json settings_;
  std::vector<Item> items_;
  std::optional<Item> held_call_;  // until it is whole
  int events_ = 0;
};

bool includes_logprobs(const Field& body) {
  const auto names_them = [](const Field& each) { return each.string() == "message.output_text.logprobs"; };
  return std::ranges::any_of(body["include"].items(), names_them);
}

}  // namespace

void responses(const Call& call) {
  Job job(call);
  job.require_one_choice();
  if (includes_logprobs(call.body)) job.want_logprobs();
  Toolbox toolbox(job.warnings());
  job.add(read_response_request(call.body, toolbox, call.service.images.can_see()));
  ResponseWriter writer(job, toolbox);
  job.run(writer);
}

void count_response_tokens(const Call& call) {
  Warnings unused;
  Toolbox toolbox(unused);
  const ChatPrompt prompt = measure(call, read_response_request(call.body, toolbox, call.service.images.can_see()));
  call.exchange.respond(Json{{"object", "response.input_tokens"}, {"input_tokens", prompt.tokens.size()}});
}

}  // namespace sluice::server
