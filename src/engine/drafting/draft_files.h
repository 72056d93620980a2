#pragma once

#include <filesystem>
#include <optional>

#include "checkpoint/checkpoint.h"
#include "engine/options.h"

namespace sluice {

// Where a model's drafts come from, once the options have been held against the files.
class DraftFiles {
 public:
  // `named` is the file of -md, a draft model or a head, and `beside` a head that came with the model. Either may be
  // empty. Fails if the options ask for a source that is not there. The model must outlive it.
  DraftFiles(const Checkpoint& model, const DraftOptions& options, const std::filesystem::path& named,
             const std::filesystem::path& beside);
  DraftFiles(const DraftFiles&) = delete;
  DraftFiles& operator=(const DraftFiles&) = delete;

  // Never Best.
  DraftOptions::Source source() const { return source_; }
  // The draft model, or the checkpoint that has the head. Null for the other sources.
  const Checkpoint* checkpoint() const { return chosen_; }
  // Whether nobody asked for the head, so that the model may go without.
  bool is_optional() const { return is_optional_; }
  void leave_out();

 private:
  DraftOptions::Source source_;
  std::optional<Checkpoint> opened_;
  const Checkpoint* chosen_ = nullptr;
  bool is_optional_ = false;
};

}  // namespace sluice
