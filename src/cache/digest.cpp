#include "cache/digest.h"

#include <openssl/sha.h>

#include <bit>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace sluice {

Fingerprint& Fingerprint::add_bytes(std::span<const std::byte> bytes) {
  fields_ += std::to_string(bytes.size()) + ':';
  fields_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return *this;
}

Digest Fingerprint::digest() const {
  Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(fields_.data()), fields_.size(), digest.data());
  return digest;
}

Checksum checksum(std::span<const std::span<const std::byte>> pieces) {
  XXH3_state_t state{};
  XXH3_128bits_reset(&state);
  for (const std::span<const std::byte> piece : pieces) XXH3_128bits_update(&state, piece.data(), piece.size());
  return std::bit_cast<Checksum>(XXH3_128bits_digest(&state));
}

}  // namespace sluice
