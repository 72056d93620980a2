#include "cache/page_folder.h"

#include <fstream>
#include <thread>

#include "base/os/file.h"
#include "checkpoint/files.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using testing::TempFolder;

constexpr int kPageBytes = 1000;
constexpr int kFileBytes = kPageBytes + sizeof(Checksum);

PageName name_of(int page) { return {.prefix = {static_cast<uint8_t>(page)}}; }

std::vector<std::byte> bytes_of(int page) {
  std::vector<std::byte> bytes(kPageBytes);
  for (int at = 0; at < kPageBytes; ++at) bytes[at] = static_cast<std::byte>(page + at * at / 7);
  return bytes;
}

bool write(PageFolder& folder, int page, Stamp stamp = Stamp::clock::now()) {
  std::vector<std::byte> bytes = bytes_of(page);
  return folder.write(name_of(page), std::array{std::span(bytes).first(300), std::span(bytes).subspan(300)}, stamp);
}

// Into other pieces than it was written from.
bool read(const PageFolder& folder, int page) {
  std::vector<std::byte> bytes(kPageBytes);
  if (!folder.read(name_of(page), std::array{std::span(bytes).first(701), std::span(bytes).subspan(701)})) return false;
  EXPECT_EQ(bytes, bytes_of(page));
  return true;
}

std::vector<fs::path> files_in(const PageFolder& folder) {
  std::vector<fs::path> files(fs::directory_iterator(folder.path()), {});
  std::ranges::sort(files);
  return files;
}

TEST(PageFolder, IsItsOwnersAlone) {
  const TempFolder parent;
  PageFolder folder(parent.path() / "new", 1 << 20);
  fs::permissions(folder.path(), fs::perms::all);
  ASSERT_TRUE(write(folder, 1));
  EXPECT_TRUE(read(PageFolder(parent.path() / "new", 1 << 20), 1));
  EXPECT_EQ(fs::status(folder.path()).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(files_in(folder).at(0)).permissions(), fs::perms::owner_read | fs::perms::owner_write);

  fs::remove_all(folder.path());
  fs::create_directory_symlink(parent.path(), folder.path());
  EXPECT_THAT([&] { PageFolder(parent.path() / "new", 1); }, testing::fails_with("not a folder of this user's own"));
  EXPECT_THAT([&] { PageFolder(parent.write("file", ""), 1); }, testing::fails_with("cannot make the folder"));
}

TEST(PageFolder, ADirectReadGivesTheSameBytesAtAnyAlignment) {
  constexpr size_t kBlock = os::File::kDirectAlignment;
  std::string text;
  for (int number = 0; text.size() < 3 * kBlock + 16; ++number) text += std::to_string(number);
  const TempFolder folder;
  const os::File file(folder.write("file", text), os::File::Mode::Read);
  alignas(kBlock) std::array<char, 5 * kBlock> room{};
  for (const size_t place : {0, 256}) {
    for (const size_t offset : {size_t{0}, size_t{100}, kBlock, 3 * kBlock}) {
      for (const size_t size : {size_t{16}, kBlock, kBlock + 1, 4 * kBlock}) {
        room.fill(0);
        const size_t count =
            file.read_directly_at(offset, std::as_writable_bytes(std::span(room).subspan(place, size)));
        EXPECT_EQ(std::string(&room[place], count), text.substr(offset, size));
      }
    }
  }
}

TEST(PageFolder, AnyDamageIsAMissAndIsDeleted) {
  const TempFolder parent;
  PageFolder folder(parent.path(), 1 << 20);
  const auto is_missed_after = [&](const auto& harm) {
    EXPECT_TRUE(write(folder, 1));
    harm(files_in(folder).at(0));
    return !read(folder, 1) && !folder.has(name_of(1));
  };
  for (int at = 0; at < kFileBytes; at += at < kPageBytes - 37 ? 37 : 1) {
    EXPECT_TRUE(is_missed_after([&](const fs::path& path) {
      std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
      const int byte = file.seekg(at).get();
      file.seekp(at).put(static_cast<char>(byte ^ 1 << at % 8));
    })) << at;
  }
  for (const int size : {0, kPageBytes, kFileBytes - 1, kFileBytes + 1}) {
    EXPECT_TRUE(is_missed_after([&](const fs::path& path) { fs::resize_file(path, size); })) << size;
  }
  EXPECT_TRUE(is_missed_after([&](const fs::path& path) {
    write(folder, 2);
    fs::rename(files_in(folder).at(1), path);
  })) << "another page under its name";
}

TEST(PageFolder, KeepsTheLatestStampsWithinItsQuota) {
  const TempFolder parent;
  PageFolder folder(parent.path(), int64_t{4} * kFileBytes);
  const Stamp start = Stamp::clock::now() - 1h;
  for (int page = 0; page < 10; ++page) {
    EXPECT_TRUE(write(folder, page, start + page * 1s));
    EXPECT_TRUE(folder.restamp(name_of(0), start + 1min));
    EXPECT_LE(files_in(folder).size(), 4);
  }
  EXPECT_FALSE(write(folder, 10, start));
  for (int page = 0; page <= 10; ++page) EXPECT_EQ(read(folder, page), page == 0 || (page >= 7 && page < 10)) << page;
}

TEST(PageFolder, ClearsAwayOnlyWhatADeadProcessLeft) {
  const TempFolder parent;
  PageFolder folder(parent.path(), 1 << 20);
  for (const char* name : {"dead.part", "live.part", "notes.txt"}) std::ofstream(folder.path() / name) << "x";
  for (const char* name : {"dead.part", "notes.txt"})
    fs::last_write_time(folder.path() / name, Stamp::clock::now() - 1h);
  write(folder, 1);
  EXPECT_FALSE(fs::exists(folder.path() / "dead.part"));
  EXPECT_EQ(files_in(folder).size(), 3);

  fs::remove_all(folder.path());
  EXPECT_TRUE(write(folder, 2) && read(folder, 2));
}

TEST(PageFolder, DoesNotEvictWhatAnotherProcessIsWriting) {
  const TempFolder parent;
  PageFolder folder(parent.path(), int64_t{4} * kFileBytes);
  std::ofstream(folder.path() / "live.part") << "x";
  for (int page = 0; page < 10; ++page) EXPECT_TRUE(write(folder, page, Stamp::clock::now() + (page + 1) * 1s));
  EXPECT_TRUE(fs::exists(folder.path() / "live.part"));
}

TEST(PageFolder, TwoUsersOfOneFolderNeverReadAWrongPage) {
  const TempFolder parent;
  const auto use = [&](int stride) {
    PageFolder folder(parent.path(), int64_t{16} * kFileBytes);
    int found = 0;
    for (int turn = 0; turn < 150; ++turn) {
      write(folder, turn * stride % 24);
      found += static_cast<int>(read(folder, turn % 24));
    }
    EXPECT_GT(found, 0);
  };
  std::thread other(use, 5);
  use(7);
  other.join();
  EXPECT_LE(files_in(PageFolder(parent.path(), 0)).size(), 16 + 2);
}

}  // namespace
}  // namespace sluice
