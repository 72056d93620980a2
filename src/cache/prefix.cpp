#include "cache/prefix.h"

#include <algorithm>

namespace sluice {
namespace {

std::span<const Media> media_within(const Prefix& prefix) {
  const auto past = std::ranges::lower_bound(prefix.media, std::ssize(prefix.tokens), {}, &Media::first);
  return prefix.media.first(past - prefix.media.begin());
}

}  // namespace

bool operator==(const Prefix& left, const Prefix& right) {
  return left.owner == right.owner && std::ranges::equal(left.tokens, right.tokens) &&
         std::ranges::equal(media_within(left), media_within(right));
}

}  // namespace sluice
