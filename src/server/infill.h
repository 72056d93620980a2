#pragma once

// Fill-in-the-middle: the prompt with which a model writes what is missing between two texts.

#include <string>
#include <vector>

#include "server/service.h"

namespace sluice::server {

struct Gap {
  struct File {
    std::string name;
    std::string text;
  };

  std::string before;
  std::string after;
  bool in_project = false;  // shown as the last file of a repository, if the model knows of those
  bool add_special = true;  // BOS, if the model has one put first
  std::vector<File> other_files;
};

// Fails if the model has no tokens for it. Whatever the texts spell stays text.
std::vector<Token> infill_prompt(const Gap& gap, const Service& service);

// Those with which the model goes on to another file, once it has filled the gap.
std::vector<Token> infill_end_tokens(const Model& model);

}  // namespace sluice::server
