#include "backend/vulkan/weights/uploader.h"

#include <cstring>
#include <utility>

namespace sluice::vulkan {
namespace {

constexpr int64_t kHalfBytes = 32 << 20;
constexpr int64_t kTaskBytes = 64 << 10;

}  // namespace

Uploader::Uploader(Device& device, int threads, int64_t total_bytes)
    : half_bytes_(std::clamp(total_bytes, kTaskBytes, kHalfBytes)),
      staging_(device, Storage::Host, 2 * half_bytes_),
      stream_(device),
      pool_(total_bytes > kHalfBytes ? threads : 1),
      commands_(stream_.begin()) {}

Place Uploader::stage(int64_t& count, int64_t piece_bytes) {
  filled_ = round_up(filled_, Texture::kTexelBytes);
  if (filled_ + piece_bytes > half_bytes_) send();
  count = std::min(count, (half_bytes_ - filled_) / piece_bytes);
  return staging_.start() + (half_ * half_bytes_ + std::exchange(filled_, filled_ + count * piece_bytes));
}

void Uploader::deliver(const Place& from, const Place& to, int64_t bytes) {
  if (to.texture != nullptr) return to.texture->fill(commands_, from, to.offset, bytes);
  vulkan::copy(commands_, from, to, bytes);
}

void Uploader::send() {
  copied_[half_] = stream_.run_once(commands_);
  half_ = 1 - half_;
  filled_ = 0;
  stream_.wait(copied_[half_]);
  commands_ = stream_.begin();
}

void Uploader::write(const Place& to, int64_t count, int64_t piece_bytes,
                     const std::function<void(int64_t, std::byte*)>& write) {
  const auto write_some = [&](std::byte* bytes, int64_t first, int64_t some) {
    pool_.for_ranges(some, ceil_div(kTaskBytes, piece_bytes), [&](int64_t begin, int64_t end, int /*thread*/) {
      for (int64_t index = begin; index < end; ++index) write(first + index, bytes + index * piece_bytes);
    });
  };
  if (to.mapped != nullptr) return write_some(to.host(), 0, count);
  for (int64_t first = 0, some = 0; first < count; first += some) {
    if (piece_bytes > half_bytes_) {
      std::vector<std::byte> piece(piece_bytes);
      write(first, piece.data());
      copy(to + first * piece_bytes, piece);
      some = 1;
      continue;
    }
    some = count - first;
    const Place from = stage(some, piece_bytes);
    write_some(from.host(), first, some);
    deliver(from, to + first * piece_bytes, some * piece_bytes);
  }
}

void Uploader::copy(const Place& to, std::span<const std::byte> bytes) {
  for (int64_t first = 0, some = 0; first < std::ssize(bytes); first += some) {
    some = std::ssize(bytes) - first;
    const Place from = stage(some, 1);
    std::memcpy(from.host(), bytes.data() + first, some);
    deliver(from, to + first, some);
  }
}

void Uploader::clear(const Place& place, int64_t bytes) { vulkan::clear(commands_, place, bytes); }

void Uploader::finish() { stream_.wait(stream_.run_once(commands_)); }

}  // namespace sluice::vulkan
