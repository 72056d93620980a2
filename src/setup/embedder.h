#pragma once

// Texts to vectors, and pairs of a query and a document to scores, for the server and the C API alike.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/model.h"

namespace sluice {

class TextTooLong : public Error {
 public:
  using Error::Error;
};

// The device failed on a text.
class EmbeddingFailed : public Error {
 public:
  using Error::Error;
};

// For a caller that must notice something else while it waits, such as its client hanging up.
struct Waiter {
  std::function<void()> wake;                  // any thread may call it
  std::function<void(Clock::duration)> sleep;  // until woken, at the latest for that long; may throw to give up
};

// One batch. Every text is checked as it is added, so that none is computed if any is refused. A `name` is what a
// message calls the text, such as input[3].
class Embedder {
 public:
  enum class Task { Embed, Rerank };

  struct Options {
    std::optional<int> dimensions;  // keeps only this many, before it normalizes
    std::optional<bool> normalize;  // unset: as the model says
  };

  // Fails if the model is not for that task.
  Embedder(const Model& model, Engine& engine, Task task);

  void add_text(std::string_view name, std::string_view text);
  // They must have the tokenizer's own markers, which is all that tells them from another tokenizer's ids.
  void add_tokens(std::string_view name, std::vector<Token> tokens);
  void set_query(std::string_view query);
  void add_document(std::string_view name, std::string_view document);
  [[noreturn]] void refuse_length(std::string_view name, int64_t tokens) const;

  int64_t token_count() const;
  // Unset: all that the model has.
  int checked_dimensions(std::optional<int> wanted) const;

  // A result for each text, in the order added. The batch may be larger than the engine's queue.
  std::vector<std::vector<float>> embed(const Options& options, const Waiter& waiter = {}) const;
  std::vector<float> scores(const Waiter& waiter = {}) const;

 private:
  void add(std::string_view name, TokenPair input);
  TokenPair fill_pair_template(std::string_view document) const;
  std::vector<std::vector<float>> run(const Waiter& waiter) const;

  const Model& model_;
  Engine& engine_;
  const EmbeddingInfo& info_;
  std::string query_;
  std::vector<Token> query_tokens_;
  std::vector<TokenPair> inputs_;
};

}  // namespace sluice
