#include "engine/drafting/draft_files.h"

#include "base/error.h"
#include "models/registry.h"

namespace sluice {
namespace {

using Source = DraftOptions::Source;

constexpr int kMaxDraftTokens = 64;

void check(const DraftOptions& draft) {
  require(draft.min_tokens >= 0 && draft.min_tokens <= draft.max_tokens && draft.max_tokens <= kMaxDraftTokens,
          "--draft-min {} and --draft-max {} must be in order, from 0 to {}", draft.min_tokens, draft.max_tokens,
          kMaxDraftTokens);
  const double length = draft.synthetic_length.value_or(1);
  require(length >= 1 && length <= draft.max_tokens + 1,
          "with {} drafts a round, --spec-synth-len must be from 1 to {}, not {}", draft.max_tokens,
          draft.max_tokens + 1, length);
}

// As in llama.cpp, draft-dflash takes a DFlash2 drafter too.
void require_type(const Checkpoint& head, const DraftOptions& options) {
  if (options.head_type.empty()) return;
  const std::string_view type = drafting_head_type(head);
  require(type.starts_with(options.head_type), "{} is not a drafter for --spec-type {}; -md alone takes any kind",
          head.path().string(), options.head_type);
}

}  // namespace

DraftFiles::DraftFiles(const Checkpoint& model, const DraftOptions& options, const std::filesystem::path& named,
                       const std::filesystem::path& beside)
    : source_(options.source) {
  check(options);
  if (source_ == Source::None || source_ == Source::Lookup) return;
  if (!named.empty()) {
    chosen_ = &opened_.emplace(Checkpoint::open(named));
    const bool is_head = drafting_head_in(*chosen_) == HeadPresence::Alone;
    require(source_ != Source::Model || !is_head,
            "{} is a drafting head, and not a whole model; -md alone takes either", named.string());
    if (source_ == Source::Best) source_ = is_head ? Source::Head : Source::Model;
    if (source_ == Source::Head) require_type(*chosen_, options);
    return;
  }
  require(source_ != Source::Model, "--draft model needs a draft model; name one with -md");
  if (!options.wants_block_drafter() && drafting_head_in(model) == HeadPresence::WithModel) {
    chosen_ = &model;
  } else if (!beside.empty()) {
    chosen_ = &opened_.emplace(Checkpoint::open(beside));
  }
  require(chosen_ != nullptr || !options.wants_block_drafter(),
          "DFlash needs a drafter's GGUF file; name one with -md");
  require(chosen_ != nullptr || source_ == Source::Best,
          "{} has no multi-token-prediction head that sluice runs; name a head's file with -md, or use --draft lookup",
          model.path().string());
  if (chosen_ != nullptr) require_type(*chosen_, options);
  is_optional_ = chosen_ != nullptr && source_ == Source::Best;
  source_ = chosen_ != nullptr ? Source::Head : Source::Lookup;
}

void DraftFiles::leave_out() {
  source_ = Source::Lookup;
  chosen_ = nullptr;
  is_optional_ = false;
}

}  // namespace sluice
