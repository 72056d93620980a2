#include "base/base64.h"

#include <openssl/evp.h>

#include "base/arithmetic.h"

namespace sluice {

std::string encode_base64(std::span<const std::byte> bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()), reinterpret_cast<const unsigned char*>(bytes.data()),
                  static_cast<int>(bytes.size()));
  return text;
}

std::optional<std::string> decode_base64(std::string text) {
  std::erase_if(text, [](char c) { return c == '\n' || c == '\r' || c == ' '; });
  text.erase(text.find_last_not_of('=') + 1);
  if (text.size() % 4 == 1 || text.find('=') != std::string::npos) return std::nullopt;
  const size_t size = text.size() * 3 / 4;
  text.resize(round_up(text.size(), size_t{4}), '=');
  std::string bytes(text.size() / 4 * 3, '\0');
  const int decoded =
      EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                      reinterpret_cast<const unsigned char*>(text.data()), static_cast<int>(text.size()));
  if (decoded != std::ssize(bytes)) return std::nullopt;
  bytes.resize(size);
  return bytes;
}

}  // namespace sluice
