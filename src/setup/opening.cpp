#include "setup/opening.h"

#include <utility>

namespace sluice {

std::unique_ptr<Model> fetch_and_open(ModelSource source, ModelOptions options) {
  require(source.hub.file.empty() || !source.repository.empty(), "-hff needs the repository, from -hf");
  source.hub.check_family = require_known_family;
  const DraftOptions::Source drafts = options.engine.draft.source;
  source.hub.with_head =
      options.draft_path.empty() && (drafts == DraftOptions::Source::Best || drafts == DraftOptions::Source::Head);
  const hub::LocalModel local =
      source.repository.empty() ? hub::LocalModel{source.path} : hub::pull(source.repository, source.hub);
  options.path = local.path;
  options.head_path = local.head;
  return std::make_unique<Model>(std::move(options));
}

}  // namespace sluice
