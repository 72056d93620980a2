#pragma once

// What the cache, which only keeps the books, asks of those who hold the data.

#include <filesystem>
#include <optional>

#include "cache/digest.h"
#include "plan/retention.h"

namespace sluice {

// Moves pages on the device, and to and from RAM. Host pages have ids of their own.
class PageMover {
 public:
  virtual ~PageMover() = default;

  virtual void copy(int pool, PageId from, PageId to) = 0;
  // Returns the new host page, or none if there is no room for it.
  virtual std::optional<PageId> save(int pool, PageId from) = 0;
  virtual void load(PageId host_page, PageId to) = 0;
  virtual void discard(PageId host_page) = 0;
};

// What a whole page is called outside the process.
struct PageName {
  Digest prefix{};  // of the archive's identity, the owner, and all tokens and media up to the page's end
  int pool = 0;

  auto operator<=>(const PageName&) const = default;
};

// Of two archived pages, the one with the earlier stamp makes way first.
using Stamp = std::filesystem::file_time_type;

// Where a page can be read: in either place, in both or nowhere.
struct PageSource {
  PageId device = kNoPage;
  PageId host = kNoPage;
};

// Keeps pages for later processes. It may lose any of them at any time.
class PageArchive {
 public:
  virtual ~PageArchive() = default;

  // Of all that a page's bits depend on, beyond its prefix.
  virtual Digest identity() const = 0;
  virtual bool has(const PageName& name) const = 0;
  // Stamps the page anew if it is there, and if not takes it from where it is. False if it is too busy for that now.
  virtual bool keep(const PageName& name, PageSource from, Stamp stamp) = 0;
};

}  // namespace sluice
