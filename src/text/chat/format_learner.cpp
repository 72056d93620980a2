#include "text/chat/format_learner.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "text/chat/characters.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice {
namespace {

using namespace sample;

constexpr size_t kNotFound = std::string_view::npos;
constexpr std::string_view kName = "{name}";
constexpr std::string_view kHarmonyAnswer = "<|channel|>final<|message|>";
constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kUsualReasoningTags = {
    {{"<think>", "</think>"},
     {"[THINK]", "[/THINK]"},
     {"<seed:think>", "</seed:think>"},
     {"<|channel>thought", "<channel|>"}}};

std::string_view after(std::string_view text, std::string_view word) {
  const size_t at = text.find(word);
  return at == kNotFound ? "" : text.substr(at + word.size());
}

std::optional<std::string_view> between(std::string_view text, std::string_view first, std::string_view second) {
  const std::string_view rest = after(text, first);
  const size_t at = rest.find(second);
  return at == kNotFound ? std::nullopt : std::optional(rest.substr(0, at));
}

// What follows the user's words, with slots for the tool's name and the calls' ids.
std::string reply_part(std::string_view rendering) {
  const size_t at = rendering.rfind(kUser);
  std::string text(at == kNotFound ? "" : rendering.substr(at + kUser.size()));
  text = replace_all(text, kTool, kName);
  for (const std::string_view id : kIds) text = replace_all(text, id, "{id}");
  return text;
}

bool ends_with(const Markup& markup, const Markup& end) { return common_suffix(markup, end) == end.size(); }
bool has_tag(const Markup& markup) { return std::ranges::any_of(markup, &Piece::is_tag); }

// Two different tags may share their "<".
size_t common_tags(const Markup& left, const Markup& right) {
  size_t size = common_prefix(left, right);
  while (size > 0 && (left[size - 1].is("<") || left[size - 1].is("/"))) --size;
  return size;
}

void add_new(std::vector<Markup>& list, const Markup& markup) {
  if (!markup.empty() && std::ranges::count(list, markup) == 0) list.push_back(markup);
}

// Ids come from the client, so a model often leaves them out: `NAME[CALL_ID]id`, or `, "id": "id"`.
void add_form_without_id(std::vector<Markup>& list) {
  const Markup markup = list.front();
  const auto id = std::ranges::find(markup, Piece::Kind::Identifier, &Piece::kind);
  const auto at = static_cast<size_t>(id - markup.begin());
  if (id == markup.end()) return;
  if (at == 2 && markup[1].is_tag()) list.push_back(joined(first_pieces(markup, 1), without_first(markup, 3)));
  if (at >= 6 && markup[at - 6].is(","))
    list.push_back(joined(first_pieces(markup, at - 6), without_first(markup, at + 2)));
}

// The arguments of the sample call: their notation, and what stands around them.
struct Arguments {
  CallFormat format;       // with the head
  size_t closing_size{0};  // how many of the pieces after the last value belong to the arguments
  std::string example;
};

class Learner {
 public:
  Learner(const Tokenizer& tokenizer, SampleTurns turns) : tokenizer_(tokenizer), turns_(std::move(turns)) {
    for (std::string* text : {&turns_.prompt, &turns_.brief_prompt, &turns_.text, &turns_.reasoning_and_text,
                              &turns_.call, &turns_.two_calls, &turns_.text_and_call, &turns_.reasoning_and_call}) {
      *text = reply_part(*text);
    }
    prompt_ = parse(turns_.prompt);
  }

  ReplyFormat learn(std::string_view source) {
    // Markup that repeats the tool's name after the arguments is a shape of its own.
    const std::string_view end = after(turns_.call, "probe_last");
    const bool repeats_name = contains(end, kName) && !contains(end, "probe_result");
    std::optional<Arguments> arguments = repeats_name ? std::nullopt : learn_arguments();
    Markup open = arguments ? learn_call_open() : Markup();
    learn_reasoning(source, open);
    open = after_reasoning(open);
    learn_text(arguments ? std::optional(open) : std::nullopt);
    if (arguments) {
      arguments->format.members.cdata = contains(source, "<![CDATA[");
      learn_calls(std::move(*arguments), open);
    }
    complete_format(format_);
    return std::move(format_);
  }

  std::optional<Arguments> learn_arguments() const {
    const std::string_view call = turns_.call;
    const auto head = between(call, kName, "probe_key");
    const auto before_text = between(call, "probe_key", "probe_first");
    const auto after_text = between(call, "probe_first", "probe_more");
    if (!head || !before_text || !after_text || !contains(call, "probe_last")) return std::nullopt;

    const Markup start = parse(std::string(kName) + std::string(*head));
    const Markup colon = parse(*before_text);
    const auto with = [&](Notation notation, size_t opening_size, std::string example) {
      return Arguments{{.heads = {without_last(start, opening_size)}, .notation = notation}, 2, std::move(example)};
    };
    if (colon == parse(R"(":")") && ends_with(start, parse(R"({")"))) return with(Notation::Json, 2, "JSON_ARGUMENTS");
    if (colon.size() == 2 && colon[0].is("=") && start.back().is("(")) {
      return with(Notation::Keywords, 1, "(KEY='VALUE')");
    }
    if (colon.size() == 2 && colon[0].is(":") && colon[1].is_tag() && start.back().is("{")) {
      const std::string quote = plain_text({colon[1]});
      Arguments arguments = with(Notation::RawJson, 1, "{KEY:" + quote + "VALUE" + quote + "}");
      arguments.format.quote = {colon[1]};
      return arguments;
    }
    if (contains(*after_text, "probe_key") || contains(*after_text, kName)) return std::nullopt;
    return learn_tagged(start, *before_text, parse(*after_text));
  }

 private:
  Markup parse(std::string_view text) const { return parse_markup(tokenizer_, text); }

  std::optional<Markup> parse_between(std::string_view text, std::string_view first, std::string_view second) const {
    const auto part = between(text, first, second);
    return part ? std::optional(parse(*part)) : std::nullopt;
  }

  // What follows the word, as far as the model writes.
  Markup tail(std::string_view text, std::string_view word) const {
    Markup markup = parse(after(text, word));
    const auto ends = [&](const Piece& piece) { return piece.token && tokenizer_.ends_generation(*piece.token); };
    markup.erase(std::ranges::find_if(markup, ends), markup.end());
    return markup;
  }

  // What comes before the word, and is not in the prompt.
  Markup lead(std::string_view text, std::string_view word) const {
    const Markup markup = parse(text.substr(0, text.find(word)));
    return contains(text, word) ? without_first(markup, common_prefix(markup, prompt_)) : Markup();
  }

  // A template may write empty reasoning, or only its closing tag.
  Markup after_reasoning(const Markup& markup) const {
    const Markup close = parse(format_.reasoning_close());
    const Markup open = parse(format_.reasoning_open());
    const auto found = std::find_end(markup.begin(), markup.end(), close.begin(), close.end());
    if (found != markup.end()) return {found + std::ssize(close), markup.end()};
    return starts_with(markup, open) ? without_first(markup, open.size()) : markup;
  }

  std::optional<Arguments> learn_tagged(const Markup& start, std::string_view before_text, const Markup& middle) const {
    const Markup end = tail(turns_.call, "probe_last");
    const size_t closing_size = common_tags(middle, end);
    MemberTags members{.before_name = without_first(middle, closing_size),
                       .before_text = parse(before_text),
                       .after_value = first_pieces(middle, closing_size),
                       .close = without_first(end, closing_size)};
    const auto tag_end = std::ranges::find_if(members.close, [](const Piece& p) { return p.is_tag() || p.is(">"); });
    if (closing_size == 0 || !middle.front().begins_tag() || members.before_name.empty() ||
        members.before_text.empty() || tag_end == members.close.end() || !ends_with(start, members.before_name)) {
      return std::nullopt;
    }
    members.close.erase(tag_end + 1, members.close.end());
    // Models that write Qwen's XML put a value on a line of its own, also where a variant of the template does not.
    members.line_breaks = before_text.ends_with('\n') || contains(turns_.call, "<tool_call><function=");

    const std::string before_number(between(turns_.call, "probe_more", "4242").value_or(before_text));
    for (const char* type : {"number", "integer", "boolean", "array", "object", "null"}) {
      std::string text = before_number;
      text = replace_all(text, contains(text, "integer") ? "integer" : "number", type);
      if (parse(text) != members.before_text) add_new(members.before_value, parse(text));
    }
    std::string example = plain_text(members.before_name) + "KEY" + std::string(before_text) + "VALUE" +
                          plain_text(members.after_value) + plain_text(members.close);
    const size_t all_closing = closing_size + members.close.size();
    CallFormat format{.heads = {without_last(start, members.before_name.size())}, .notation = Notation::Tagged};
    format.members = std::move(members);
    return Arguments{std::move(format), all_closing, std::move(example)};
  }

  // What stands before a call's name, whatever comes before the call.
  Markup learn_call_open() const {
    Markup open = lead(turns_.call, kName);
    for (const auto& other : {parse_between(turns_.text_and_call, kText, kName),
                              parse_between(turns_.reasoning_and_call, kReasoning, kName)}) {
      if (other) open = without_first(open, open.size() - common_suffix(open, *other));
    }
    return open;
  }

  void learn_reasoning(std::string_view source, const Markup& call_open) {
    const auto before_call = parse_between(turns_.reasoning_and_call, kReasoning, kName);
    const auto ending = before_call ? before_call : parse_between(turns_.reasoning_and_text, kReasoning, kText);
    const bool rendered = ending && has_tag(*ending);
    const auto* usual = std::ranges::find_if(kUsualReasoningTags, [&](const auto& tags) {
      if (rendered) return contains(plain_text(*ending), tags.second);
      return contains(source, tags.first) || contains(source, tags.second);
    });
    format_.reasons = rendered || usual != kUsualReasoningTags.end();
    Markup open;
    Markup close;
    if (usual == kUsualReasoningTags.end() && rendered) {
      close = without_last(*ending, common_suffix(*ending, before_call ? call_open : lead(turns_.text, kText)));
      if (close.empty()) close = first_pieces(*ending, 1);
      open = learn_reasoning_open(before_call ? turns_.reasoning_and_call : turns_.reasoning_and_text, close);
    }
    if (open.empty()) {
      const auto& tags = usual != kUsualReasoningTags.end() ? *usual : kUsualReasoningTags.front();
      open = parse(tags.first);
      close = parse(tags.second);
    }
    if (open.front().is_tag()) open.front().space.clear();  // a word, as in " to=self", needs it
    close.front().space.clear();
    format_.reasoning_opens = {open};
    format_.reasoning_closes = {exactly(close)};
    format_.fillers = {close};  // where the prompt has closed the reasoning, a model may do so again
  }

  // If the turn has nothing of its own before the reasoning, the prompt has opened it, and may have closed it too.
  Markup learn_reasoning_open(std::string_view turn, const Markup& close) const {
    if (Markup own = lead(turn, kReasoning); !own.empty()) return own;
    const size_t with = common_prefix(prompt_, parse(turn));
    const size_t without =
        std::min(common_prefix(prompt_, parse(turns_.text)), common_prefix(prompt_, parse(turns_.brief_prompt)));
    if (without < with) return without_first(first_pieces(prompt_, with), without);
    const Markup rest = without_first(prompt_, with);
    return rest.empty() || rest == close ? without_first(first_pieces(prompt_, with), with - 1) : rest;
  }

  // Markup without a tag could be the answer's own text. It counts only where nothing else tells text from calls.
  void learn_text(const std::optional<Markup>& call_open) {
    const bool needed = call_open && call_open->empty();
    const Markup unshared = without_first(prompt_, common_prefix(prompt_, parse(turns_.text)));
    const bool follows_prompt = after_reasoning(unshared).empty();
    const Markup open = after_reasoning(lead(turns_.text, kText));
    if (follows_prompt && (has_tag(open) || needed)) add_new(format_.text_opens, open);
    const Markup end = tail(turns_.text, kText);
    if (!end.empty() && end.front().is_tag()) {
      add_new(format_.text_closes, end);
      add_new(format_.fillers, end);
    }
    const auto before_call = parse_between(turns_.text_and_call, kText, kName);
    if (call_open && before_call && format_.has_headers()) {
      add_new(format_.text_opens, after_reasoning(lead(turns_.text_and_call, kText)));
      add_new(format_.text_closes, without_last(*before_call, common_suffix(*before_call, *call_open)));
    }
  }

  void learn_calls(Arguments arguments, const Markup& open) {
    CallFormat& calls = arguments.format;
    const std::string_view second_call = after(turns_.two_calls, "probe_last");
    const auto between_calls = between(turns_.two_calls, "probe_last", kName);
    calls.several = between_calls && contains(second_call, "probe_last");
    Markup end = without_first(tail(calls.several ? second_call : turns_.call, "probe_last"), arguments.closing_size);
    const Markup next = calls.several ? without_first(parse(*between_calls), arguments.closing_size) : Markup();

    const size_t shared = common_tags(next, end);
    const size_t own = std::max(shared, end.size() - common_suffix(end, tail(turns_.text, kText)));
    const size_t close_size = calls.several ? shared : own;
    calls.closes = {first_pieces(end, close_size)};
    add_new(format_.fillers, without_first(end, own));
    end = without_first(first_pieces(end, own), close_size);
    const Markup next_open = without_first(next, close_size);
    if (!calls.several || ends_with(next_open, open)) {
      calls.separator = without_last(next_open, open.size());
      add_new(format_.fillers, calls.separator);
      add_new(format_.fillers, end);
    } else {
      calls.next_open = next_open;
      calls.last_close = end;
    }
    calls.opens = {open};
    const auto ends_in_space = [](std::string_view text) { return !text.empty() && is_json_space(text.back()); };
    calls.heads.front().front().loose =
        ends_in_space(between_calls.value_or("")) || ends_in_space(turns_.call.substr(0, turns_.call.find(kName)));
    calls.example = trim_spaces(plain_text(open) + plain_text(calls.heads.front()) + arguments.example +
                                plain_text(calls.closes.front()) + plain_text(calls.last_close));
    calls.example = replace_all(calls.example, kName, "NAME");
    add_habits(calls);
    format_.calls = std::move(calls);
  }

  // What models write although their templates do not.
  void add_habits(CallFormat& calls) {
    add_form_without_id(calls.heads);
    add_form_without_id(calls.closes);
    const Markup open = calls.opens.front();
    // Qwen3-Coder forgets its <tool_call>.
    if (open.size() > 1 && open[0].is_tag() && open[1].begins_tag()) calls.opens.push_back(without_first(open, 1));
    // Llama 3 copies the form in which it was shown the tools.
    if (open == parse(R"({"name": ")")) {
      calls.opens.push_back(parse(R"({"type": "function", "name": ")"));
      format_.fillers.push_back(parse(";"));
    }
  }

  const Tokenizer& tokenizer_;
  SampleTurns turns_;
  Markup prompt_;
  ReplyFormat format_;
};

}  // namespace

bool shows_known_call(const Tokenizer& tokenizer, std::string_view rendering) {
  return Learner(tokenizer, {.call = std::string(rendering)}).learn_arguments().has_value();
}

ReplyFormat learn_format(const Tokenizer& tokenizer, std::string_view source, SampleTurns turns) {
  const bool addresses_tool = contains(after(turns.call, "to=functions."), "<|message|>");
  if (addresses_tool || contains(source, kHarmonyAnswer)) return harmony_format(tokenizer);
  return Learner(tokenizer, std::move(turns)).learn(source);
}

}  // namespace sluice
