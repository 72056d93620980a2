#include "setup/fetching.h"

#include "setup/outputs.h"

namespace sluice {

ModelOptions fetch_files(ModelSource source, ModelOptions options) {
  require(source.hub.file.empty() || !source.repository.empty(), "-hff needs the repository, from -hf");
  require_not_a_model("--save-expert-profile", options.sizing.placement.profile_to_write);
  source.hub.check_family = require_known_family;
  const DraftOptions::Source drafts = options.engine.draft.source;
  if (!source.draft_repository.empty() && options.engine.draft.takes_file()) {
    hub::PullOptions pulling = source.hub;
    pulling.file.clear();
    options.draft_path = hub::pull(source.draft_repository, pulling).path;
  }
  source.hub.with_head =
      options.draft_path.empty() && (drafts == DraftOptions::Source::Best || drafts == DraftOptions::Source::Head);
  source.hub.head_is_block_drafter = options.engine.draft.wants_block_drafter();
  source.hub.with_mmproj = options.vision.enabled && options.vision.mmproj.empty();
  const hub::LocalModel local = source.repository.empty()
                                    ? hub::LocalModel{.path = source.path, .mmproj = source.mmproj_beside}
                                    : hub::pull(source.repository, source.hub);
  options.path = local.path;
  options.head_path = local.head;
  if (source.hub.with_mmproj && !local.mmproj.empty()) {
    options.vision.mmproj = local.mmproj;
    options.vision.is_optional = true;
  }
  return options;
}

}  // namespace sluice
