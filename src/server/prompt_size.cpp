#include "server/prompt_size.h"

#include "engine/engine.h"
#include "engine/model.h"

namespace sluice::server {
namespace {

constexpr size_t kAlwaysCountedBytes = 1 << 20;
constexpr size_t kPieceBytes = 64 << 10;
constexpr size_t kHeaderBytes = 32;  // about, of a message; it is at least one token

}  // namespace

void refuse_if_far_too_long(std::span<const std::string_view> texts, const Service& service) {
  size_t bytes = 0;
  for (const std::string_view text : texts) bytes += kHeaderBytes + text.size();
  if (bytes <= kAlwaysCountedBytes) return;

  const int context = service.engine.limits().positions;
  size_t bytes_read = 0;
  size_t tokens = 0;
  for (const std::string_view text : texts) {
    bytes_read += kHeaderBytes;
    ++tokens;
    for (size_t at = 0; at <= text.size(); at += kPieceBytes) {
      const std::string_view piece = text.substr(at, kPieceBytes);
      bytes_read += piece.size();
      tokens += service.model.tokenizer().encode(piece, {.add_special = false}).size();
      if (tokens / 2 > static_cast<size_t>(context)) {
        throw PromptTooLong(static_cast<int64_t>(tokens * bytes / bytes_read), context);
      }
    }
  }
}

}  // namespace sluice::server
