#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "cache/host_pages.h"
#include "cache/page_mover.h"
#include "cache/page_pool.h"
#include "cache/prefix_tree.h"

namespace sluice {

// Decides which pages hold each sequence's past, and remembers them by their prefixes for later prompts. It moves no
// data but through a PageMover, and counts on steps and moves taking effect in order: a page that is given up may be
// given out at once, though a step in flight still reads it.
//
// A sequence is opened, then extended for each step, whose positions are later committed or rolled back.
//
// A page that must leave the device is saved on the host if a later prompt may need it. Window and State pools are too
// large to keep for every position, so a sequence names resume points, and only their pages are saved. Whole pages also
// go to an archive as soon as they are committed, if there is one.
class Cache {
 public:
  struct Shape {
    std::vector<Retention> pools;
    std::vector<int> pages;           // in each pool
    std::vector<int64_t> host_bytes;  // of a saved page of each pool; empty if none are saved
    int sequences = 1;
  };

  struct Occupancy {
    int pages = 0;
    int used = 0;
    int idle = 0;
    int owners = 0;  // that have anything cached or open; it shows a leak to tests
    int media = 0;   // likewise
  };

  // How a sequence came by the prefix that it started from, in tokens.
  struct Origins {
    int matched = 0;    // known for its owner, whether or not it could resume there
    int from_ram = 0;   // beyond what the device alone would have served
    int from_disk = 0;  // beyond what the device and RAM would have
  };

  // A page on the device that is to be filled from the archive.
  struct Missing {
    PageName name;
    PageId page = kNoPage;
  };

  // The mover and the archive must outlive it.
  Cache(const Shape& shape, PageMover& mover, PageArchive* archive = nullptr);

  // Starts a sequence from the longest prefix of `reusable` at which every pool can resume, and returns its length.
  // Pools that keep all positions set aside pages for `length` of them. Without room, it changes nothing.
  // `resume_points` are positions. If there are any, the position where it is closed is another; if none, nothing of it
  // is saved.
  std::optional<int> open(int sequence, const Prefix& reusable, int length, std::span<const int> resume_points = {});

  // How much of `prefix` begins a cached sequence, whether or not it can resume there.
  int shared_length(const Prefix& prefix) const { return match(prefix).length; }

  // A step that is never rolled back may write a state in place, where its pool allows that.
  enum class Undo { Possible, Never };

  // Gives the sequence the pages for a step that ends at position `end`. Without room, it changes nothing. A state does
  // not take in the last `drafted` tokens, so for commit the step ends before those.
  bool extend(int sequence, int end, int drafted = 0, Undo undo = Undo::Possible);
  // Pools that are written in place have few pages. This many are left once each open sequence has one to write, so
  // this many steps could be rolled back. It is below 0 only for a step or two, while sequences share a state.
  int spare_states() const;
  // The same for a step that writes no state, and is never committed.
  bool extend_rows(int sequence, int end);

  // For the step last extended for. A State pool's has two pages: the state to read (kNoPage at position 0), and the
  // one to write, which may be the same.
  std::span<const PageId> page_table(int sequence, int pool) const;
  std::vector<std::span<const PageId>> page_tables(int sequence) const;

  // Makes the next positions, which hold these tokens, final. Later prompts are served those up to the first that is
  // not `shareable`. With a State pool they must end where a step does.
  void commit(int sequence, std::span<const Token> tokens, bool shareable);

  // Forgets the positions that are not committed.
  void roll_back(int sequence);

  // Ends the sequence. What it committed stays for reuse, until its pages are the longest idle and are needed.
  void close(int sequence);

  int committed(int sequence) const { return sequences_[sequence].committed; }

  // With a State pool a prompt resumes only where a step ended at a page's edge, and a step is committed only whole.
  bool has_state() const;

  const Origins& origins(int sequence) const { return sequences_[sequence].origins; }

  // Whether the archive would let a prompt resume later than the device and RAM do.
  bool archive_has_more(const Prefix& reusable) const;
  // If it would, and a sequence of `length` has room, sets aside pages for what is missing. One restore at a time.
  std::vector<Missing> begin_restore(const Prefix& reusable, int length);
  // The others have been filled, and now serve any prompt.
  void end_restore(std::span<const Missing> failed);

  // The backlog is the pages that the archive was too busy for, while they are on the device or the host.
  bool has_backlog() const { return !backlog_.empty(); }
  // Offers it the first of them again: the latest conversation's, from its start. False if it is still too busy.
  bool archive_from_backlog();

  // Moves every idle page to the host, as far as there is room.
  void vacate_device();

  Occupancy occupancy() const;
  // How many pages would leave the device if the open sequences ended, and `pages` more were wanted of the pool.
  int displaced_by(int pool, int pages) const;

  // For tests. Fails, saying how, if the books do not balance.
  void check() const;

 private:
  struct Pool {
    Retention retention;
    PagePool pages;
    int64_t host_bytes = 0;

    bool is_state() const { return retention.rule == Retention::Rule::State; }
    bool keeps_all() const { return retention.rule == Retention::Rule::All; }
    // The index of the first page that a token at `position` reads.
    int first_page(int position) const;
    // Whether a prompt needs the node's page to resume at `point`, or at the page's edge before it.
    bool resumes_from(const PrefixNode& node, int point) const;
    int first_restored(int pages, int pages_in_tree) const;
  };

  struct Holding {
    // For rows, a page for every kPageTokens positions. For a state, one for each of OpenSequence::step_ends.
    std::vector<PageId> table;
    int dropped = 0;  // pages that have left the window
  };

  struct OpenSequence {
    PrefixNode* node = nullptr;  // of its last whole shared page; null while it is closed
    std::vector<Key> tail;       // shareable keys committed after that page
    bool sharing = true;
    int committed = 0;
    int extended = 0;               // the end of the last step
    std::vector<int> step_ends;     // the committed position, then the end of each step beyond it
    std::vector<Holding> holdings;  // one a pool
    std::vector<int> resume_points;
    std::vector<Media> media;
    std::vector<Key> media_keys;  // one for each of `media`, held while it is open
    Origins origins;
    Stamp opened;

    Key key_at(int position, Token token) const;
  };

  struct Hit {
    std::vector<PrefixNode*> path;  // a node for each page, of which the last may be used in part
    int length = 0;

    std::span<PrefixNode* const> whole_pages() const { return std::span(path).first(length / kPageTokens); }
    void cut_to(size_t pages) {
      path.resize(pages);
      length = static_cast<int>(pages) * kPageTokens;
    }
  };

  // cache.cpp: an open sequence
  bool owns_state(const OpenSequence& open, int pool) const;
  int spare_states(int pool) const;
  bool writes_in_place(const OpenSequence& open, int pool, Undo undo) const;
  void take_state_to_write(OpenSequence& open, int pool, bool in_place);
  void truncate(int pool, std::vector<PageId>& table, size_t size);
  void publish_tail(OpenSequence& open);
  void drop_past(OpenSequence& open);

  // resuming.cpp: opening one
  Hit match(const Prefix& prefix) const;
  Hit resumable(Hit hit, Tier tier) const;
  std::span<PrefixNode* const> sources(int pool, const Hit& hit) const;
  bool can_resume(const Hit& hit, Tier tier) const;
  int pages_needed(int pool, const Hit& hit, int length) const;
  void begin(OpenSequence& open, const Prefix& prefix, const Hit& hit, std::span<const int> resume_points);
  void hold_sources(int pool, const Hit& hit);
  void take_shared_pages(int pool, OpenSequence& open, const Hit& hit);
  void copy_last_page(OpenSequence& open, const PrefixNode& source);

  // eviction.cpp: making room
  PageId allocate(int pool);
  void evict(int pool, PageId on_device);
  void evict_from_host(int pool, PrefixNode& node);
  void drop_if_useless(int pool, PrefixNode& node);
  void set_worth(NodePage& page, Worth worth);
  void mark_for_saving(PrefixNode& node, std::span<const int> resume_points);
  void demote_passed_points(const OpenSequence& open, PrefixNode& node);
  void forget(PrefixNode& leaf);
  void prune(PrefixNode* node);

  // archiving.cpp: to and from the archive
  Digest root_digest(std::string_view owner) const;
  void name(const OpenSequence& open, PrefixNode& node) const;
  void archive_key_pages(const OpenSequence& open, PrefixNode& node);
  void archive_page(const OpenSequence& open, PrefixNode& node, int pool);
  void leave_backlog(PrefixNode& node, int pool);
  std::vector<Digest> reachable_pages(const Prefix& prefix, const Hit& matched) const;
  std::vector<Digest> restorable_pages(const Prefix& prefix, const Hit& matched) const;

  // check.cpp
  void check_sequence(const OpenSequence& open) const;
  void check_tree() const;

  std::vector<Pool> pools_;
  PrefixTree tree_;
  std::vector<OpenSequence> sequences_;  // the last is for restores
  std::vector<Token> restored_tokens_;
  PageMover& mover_;
  PageArchive* archive_;
  std::set<std::tuple<Stamp, PrefixNode*, int>, std::greater<>> backlog_;  // a page's stamp, node and pool
  HostPages host_pages_;
};

}  // namespace sluice
