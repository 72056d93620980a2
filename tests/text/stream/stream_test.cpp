#include <gtest/gtest.h>

#include <random>

#include "base/utf8.h"
#include "text/stream/stop_matcher.h"
#include "text/stream/utf8_repairer.h"

namespace sluice {
namespace {

using Texts = std::vector<std::string>;

std::string random_text(std::mt19937& random, std::string_view alphabet, size_t longest) {
  std::string text(random() % (longest + 1), ' ');
  for (char& byte : text) byte = alphabet[random() % alphabet.size()];
  return text;
}

template <class Stream>
std::string push_in_random_cuts(Stream& stream, std::string_view text, std::mt19937& random) {
  std::string result;
  while (!text.empty()) {
    const std::string_view piece = text.substr(0, random() % 4);
    result += stream.push(piece);
    text.remove_prefix(piece.size());
  }
  return result + stream.finish();
}

// What each push gives, and then finish.
template <class Stream>
Texts deltas(Stream stream, const Texts& pieces) {
  Texts result;
  for (const std::string& piece : pieces) result.push_back(stream.push(piece));
  result.push_back(stream.finish());
  return result;
}

TEST(Utf8Repairer, ReplacesABadByte) {
  EXPECT_EQ(deltas(Utf8Repairer(), {"A", "\xff", "B"}), (Texts{"A", "\ufffd", "B", ""}));
}

TEST(Utf8Repairer, HoldsACharacterUntilItIsWhole) {
  EXPECT_EQ(deltas(Utf8Repairer(), {"\xf0", "\x9f", "\x98", "\x80"}), (Texts{"", "", "", "\U0001F600", ""}));
  EXPECT_EQ(deltas(Utf8Repairer(), {"\xf0", "\x9f"}), (Texts{"", "", "\ufffd"}));
}

// The expected texts are those of Python's bytes.decode(errors="replace").
TEST(Utf8Repairer, ReplacesEachMaximalIllFormedPart) {
  EXPECT_EQ(repair_utf8("x\xf1\x80\x80\xe1\x80\xc2y\x80z\x80\xbf!"), "x\ufffd\ufffd\ufffdy\ufffdz\ufffd\ufffd!");
  EXPECT_EQ(repair_utf8("\xc0\xaf"), "\ufffd\ufffd");
  EXPECT_EQ(repair_utf8("\xe0\x80\xbf"), "\ufffd\ufffd\ufffd");
  EXPECT_EQ(repair_utf8("\xed\xa0\x80"), "\ufffd\ufffd\ufffd");
  EXPECT_EQ(repair_utf8("\xf4\x90\x80\x80"), "\ufffd\ufffd\ufffd\ufffd");
}

TEST(Utf8Repairer, KeepsEveryCharacter) {
  std::string text;
  for (char32_t character = 0; character <= 0x10ffff; character += 17) {
    if (character >= 0xd800 && character <= 0xdfff) continue;
    const size_t start = text.size();
    append_utf8(text, character);
    ASSERT_EQ(decode_utf8(text.substr(start)), character);
  }
  EXPECT_EQ(repair_utf8(text), text);
}

TEST(Utf8Repairer, GivesTheSameValidTextHoweverItIsCut) {
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    const std::string bytes = random_text(random, "a\x80\x90\xa0\xbf\xc2\xe0\xed\xf0\xf4\xff", 12);
    Utf8Repairer repairer;
    const std::string text = push_in_random_cuts(repairer, bytes, random);
    ASSERT_EQ(text, repair_utf8(bytes));
    ASSERT_EQ(valid_utf8_prefix(text), text.size());
  }
}

TEST(StopMatcher, CutsInsideAPiece) {
  EXPECT_EQ(deltas(StopMatcher(Texts{"\n"}), {"ok", "?\n", "x"}), (Texts{"ok", "?", "", ""}));
}

TEST(StopMatcher, ReleasesAStartThatNeverMatches) {
  EXPECT_EQ(deltas(StopMatcher(Texts{"END"}), {"ok", "EN"}), (Texts{"ok", "", "EN"}));
  EXPECT_EQ(deltas(StopMatcher(Texts{"END"}), {"EN", "E", "x"}), (Texts{"", "EN", "Ex", ""}));
}

TEST(StopMatcher, SendsNoPartOfAMatch) {
  EXPECT_EQ(deltas(StopMatcher(Texts{"END"}), {"ok", "EN", "D", "x"}), (Texts{"ok", "", "", "", ""}));
}

// The text before the stop that ends first, and that stop.
std::pair<std::string, std::optional<std::string>> search(const std::string& text, const Texts& stops) {
  for (size_t end = 1; end <= text.size(); ++end) {
    for (size_t begin = 0; begin < end; ++begin) {
      for (const std::string& stop : stops) {
        if (text.substr(begin, end - begin) == stop) return {text.substr(0, begin), stop};
      }
    }
  }
  return {text, std::nullopt};
}

TEST(StopMatcher, AgreesWithAPlainSearchHoweverItIsCut) {
  std::mt19937 random(2);
  for (int round = 0; round < 2000; ++round) {
    const Texts stops = {random_text(random, "ab", 7), random_text(random, "ab", 7), random_text(random, "abc", 4)};
    const std::string text = random_text(random, "aabbc", 24);
    StopMatcher matcher(stops);
    const std::string sent = push_in_random_cuts(matcher, text, random);
    ASSERT_EQ(std::pair(sent, matcher.matched()), search(text, stops));
  }
}

}  // namespace
}  // namespace sluice
