#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

namespace sluice {

using Digest = std::array<uint8_t, 32>;

// The SHA-256 of a list of fields, for identity. Each field has its length, so no two lists run together.
class Fingerprint {
 public:
  Fingerprint& add_bytes(std::span<const std::byte> bytes);
  Fingerprint& add_text(std::string_view text) { return add_bytes(std::as_bytes(std::span(text))); }

  // Padding has no fixed value, so it is refused.
  template <class T>
  requires std::has_unique_object_representations_v<T> || std::is_floating_point_v<T> Fingerprint& add(const T& value) {
    return add_bytes(std::as_bytes(std::span(&value, 1)));
  }

  Digest digest() const;

 private:
  std::string fields_;
};

// The 128-bit XXH3 of the pieces end to end. It finds damage as fast as memory is read, but not forgery.
using Checksum = std::array<uint8_t, 16>;
Checksum checksum(std::span<const std::span<const std::byte>> pieces);

}  // namespace sluice
