#include "setup/embedder.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <span>
#include <thread>

#include "base/utf8.h"

namespace sluice {
namespace {

// Nothing wakes a batch when another's texts leave the queue.
constexpr auto kQueuePoll = std::chrono::milliseconds(10);

std::string_view purpose(const Model& model) {
  const std::optional<EmbeddingInfo>& info = model.info().embedding;
  if (!info) return "generates text";
  return info->reranks() ? "is a reranker" : "is an embedding model";
}

const EmbeddingInfo& info_for(const Model& model, Embedder::Task task) {
  const std::optional<EmbeddingInfo>& info = model.info().embedding;
  const bool reranks = task == Embedder::Task::Rerank;
  if (info && info->reranks() == reranks) return *info;
  fail("{} {}, and cannot {}", model.info().name, purpose(model),
       reranks ? "rerank; load a reranker" : "give embeddings; load an embedding model");
}

void require_utf8(std::string_view name, std::string_view text) {
  const size_t valid = valid_utf8_prefix(text);
  require(valid == text.size(), "{} is not UTF-8 at byte {}", name, valid);
}

// Whether the tokens are `markers` with a text somewhere between them.
bool has_markers(std::span<const Token> tokens, std::span<const Token> markers) {
  if (markers.empty() || tokens.size() < markers.size()) return false;
  const auto at_end = std::span(std::ranges::mismatch(markers, tokens).in1, markers.end());
  return std::ranges::equal(at_end, tokens.last(at_end.size()));
}

void scale_to_unit_length(std::vector<float>& vector) {
  constexpr double kLeastLength = 1e-12;
  double squares = 0;
  for (const double value : vector) squares += value * value;
  const double length = std::max(std::sqrt(squares), kLeastLength);
  for (float& value : vector) value = static_cast<float>(value / length);
}

std::vector<float> result_of(Update update) {
  if (update.finish == FinishReason::Failed) throw EmbeddingFailed(update.error);
  if (update.finish == FinishReason::Cancelled) throw Unavailable("the engine has stopped");
  if (!std::ranges::all_of(update.vector, [](float value) { return std::isfinite(value); })) {
    throw EmbeddingFailed("the model's result is not finite; its file may be damaged");
  }
  return std::move(update.vector);
}

}  // namespace

Embedder::Embedder(const Model& model, Engine& engine, Task task)
    : model_(model), engine_(engine), info_(info_for(model, task)) {}

void Embedder::add_text(std::string_view name, std::string_view text) {
  require_utf8(name, text);
  add(name, {model_.tokenizer().encode(info_.prefix + std::string(text))});
}

void Embedder::add_tokens(std::string_view name, std::vector<Token> tokens) {
  require(has_markers(tokens, model_.tokenizer().encode("")),
          "{} has token ids that may be another tokenizer's, since they lack this model's start and end tokens; send "
          "text (in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False)",
          name);
  for (const Token token : tokens) {
    require(token >= 0 && token < engine_.vocabulary(), "{} has the token {}, and the model's are from 0 to {}", name,
            token, engine_.vocabulary() - 1);
  }
  add(name, {std::move(tokens)});
}

void Embedder::set_query(std::string_view query) {
  require_utf8("the query", query);
  query_ = info_.prefix + std::string(query);
  query_tokens_ = model_.tokenizer().encode(query_, {.add_special = false, .parse_special = false});
  if (std::ssize(query_tokens_) > engine_.limits().positions) refuse_length("the query", std::ssize(query_tokens_));
}

void Embedder::add_document(std::string_view name, std::string_view document) {
  require_utf8(name, document);
  const std::string pair_name = fmt::format("{} with the query", name);
  if (!info_.pair_template.empty()) return add(pair_name, fill_pair_template(document));
  const Tokenizer& tokenizer = model_.tokenizer();
  add(pair_name,
      tokenizer.join(query_tokens_, tokenizer.encode(document, {.add_special = false, .parse_special = false})));
}

TokenPair Embedder::fill_pair_template(std::string_view document) const {
  std::string_view rest = info_.pair_template;
  std::string text;
  const auto fill = [&](std::string_view field, std::string_view value) {
    const size_t at = rest.find(field);
    require(at != std::string_view::npos, "the model's rerank template lacks {{query}} and then {{document}}");
    text.append(rest.substr(0, at)).append(value);
    rest.remove_prefix(at + field.size());
    return ByteRange{text.size() - value.size(), text.size()};
  };
  const std::array plain = {fill("{query}", query_), fill("{document}", document)};
  return {model_.tokenizer().encode(text.append(rest), {.add_special = false, .plain = plain})};
}

void Embedder::add(std::string_view name, TokenPair input) {
  require(!input.tokens.empty(), "{} is empty", name);
  if (std::ssize(input.tokens) > engine_.limits().positions) refuse_length(name, std::ssize(input.tokens));
  inputs_.push_back(std::move(input));
}

void Embedder::refuse_length(std::string_view name, int64_t tokens) const {
  const int context = engine_.limits().positions;
  const int most = model_.info().trained_context;
  const std::string remedy = context < most ? fmt::format(", or raise the context (-c), up to {}", most) : "";
  throw TextTooLong(fmt::format("{} has {} tokens, and the maximum context length is {} tokens; split the text{}", name,
                                tokens, context, remedy));
}

int64_t Embedder::token_count() const {
  int64_t count = 0;
  for (const TokenPair& input : inputs_) count += std::ssize(input.tokens);
  return count;
}

std::vector<std::vector<float>> Embedder::run(const Waiter& waiter) const {
  // Two steps' worth keeps the device busy, and leaves other batches their turn.
  const size_t window = 2 * static_cast<size_t>(engine_.limits().sequences);
  std::vector<std::vector<float>> results;
  std::deque<Generation> pending;
  const auto submit_more = [&] {
    try {
      for (size_t next = results.size() + pending.size(); next < inputs_.size() && pending.size() < window; ++next) {
        Request request{.prompt = inputs_[next].tokens, .max_tokens = 0};
        request.second_segment = inputs_[next].second_segment.value_or(request.second_segment);
        request.reuse_cache = false;
        request.on_update = waiter.wake;
        pending.push_back(engine_.submit(std::move(request)));
      }
    } catch (const QueueFull&) {
      // The rest wait here.
    }
  };

  while (results.size() < inputs_.size()) {
    submit_more();
    Update update;
    if (!pending.empty()) update = waiter.sleep ? pending.front().take() : pending.front().take_all();
    if (update.finish) {
      results.push_back(result_of(std::move(update)));
      pending.pop_front();
    } else if (waiter.sleep) {
      waiter.sleep(kQueuePoll);
    } else {
      std::this_thread::sleep_for(kQueuePoll);
    }
  }
  return results;
}

int Embedder::checked_dimensions(std::optional<int> wanted) const {
  const int width = model_.info().width;
  const int dimensions = wanted.value_or(width);
  require(dimensions >= 1 && dimensions <= width, "dimensions must be from 1 to {}, not {}", width, dimensions);
  return dimensions;
}

std::vector<std::vector<float>> Embedder::embed(const Options& options, const Waiter& waiter) const {
  const int dimensions = checked_dimensions(options.dimensions);
  std::vector<std::vector<float>> vectors = run(waiter);
  for (std::vector<float>& vector : vectors) {
    vector.resize(dimensions);
    if (options.normalize.value_or(info_.normalize)) scale_to_unit_length(vector);
  }
  return vectors;
}

std::vector<float> Embedder::scores(const Waiter& waiter) const {
  std::vector<float> scores;
  for (const std::vector<float>& logits : run(waiter)) {
    // Two logits are those of "yes" and "no".
    scores.push_back(logits.size() == 1 ? logits[0] : 1 / (1 + std::exp(logits.at(1) - logits.at(0))));
  }
  return scores;
}

}  // namespace sluice
