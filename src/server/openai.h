#pragma once

// What OpenAI's APIs have in common.

#include <string>

#include "server/job.h"

namespace sluice::server {

// [{token, logprob, bytes, top_logprobs}]
Json logprob_list(const Job& job, Tokens tokens);

// As llama.cpp has them.
Json timings(const Choice& choice);
Json prompt_progress(const Choice& choice);

// A reply that is a list of choices, as those of completions and chat completions are.
class ChoicesWriter : public ReplyWriter {
 public:
  void progress(const Choice& choice) final;
  void keep_alive() final;
  void end() final;
  void fail(const ApiError& error) final;
  std::string whole() const final;

 protected:
  ChoicesWriter(Job& job, std::string_view id_prefix, std::string_view whole_type, std::string_view chunk_type);

  // These take a choice's own members, and add its index and finish_reason.
  void send_chunk(const Choice& choice, Json members);
  virtual Json whole_choice(const Choice& choice) const = 0;
  virtual Json empty_choice() const = 0;

  Job& job_;

 private:
  Json envelope(std::string_view type) const;
  Json usage() const;
  Json chunk(const Choice& choice, Json members);

  const std::string id_;
  const std::string_view whole_type_;
  const Json chunk_envelope_;
  const bool includes_usage_;
  bool sent_any_ = false;
};

}  // namespace sluice::server
