#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cache/page_pool.h"
#include "cache/prefix_tree.h"

namespace sluice {

// Moves the cache's data. Host pages have ids of their own, from 0 in each pool.
class PageMover {
 public:
  virtual ~PageMover() = default;

  virtual void copy(int pool, PageId from, PageId to) = 0;
  // Returns false if that host page is new, and there is no memory for it.
  virtual bool save(int pool, PageId from, PageId host_page) = 0;
  virtual void load(int pool, PageId host_page, PageId to) = 0;
};

// Decides which pages hold each sequence's past, and remembers them by their prefixes for later prompts. It moves no
// data but through a PageMover, and counts on steps and moves taking effect in order: a page that is given up may be
// given out at once, though a step in flight still reads it.
//
// A sequence is opened, then extended for each step, whose positions are later committed or rolled back.
//
// Window and State pools are too small to keep a conversation's past. So a sequence names resume points, and a page
// that one of those needs is saved on the host when it must leave the device.
class Cache {
 public:
  struct Shape {
    std::vector<Retention> pools;
    std::vector<int> pages;       // in each pool
    std::vector<int> host_pages;  // likewise, but none where all positions are kept; may be empty
    int sequences = 1;
  };

  struct Occupancy {
    int pages = 0;
    int used = 0;
    int idle = 0;
    int owners = 0;  // that have anything cached or open
    int media = 0;   // likewise
  };

  // The mover must outlive it.
  Cache(const Shape& shape, PageMover& mover);

  // Starts a sequence from the longest prefix of `reusable` at which every pool can resume, and returns its length.
  // Pools that keep all positions set aside pages for `length` of them. Without room, it changes nothing.
  // `resume_points` are positions. If there are any, the position where it is closed is another.
  std::optional<int> open(int sequence, const Prefix& reusable, int length, std::span<const int> resume_points = {});

  // How much of `prefix` begins a cached sequence, whether or not it can resume there.
  int shared_length(const Prefix& prefix) const { return match(prefix).length; }

  // Gives the sequence the pages for a step that ends at position `end`. Without room, it changes nothing. A state does
  // not take in the last `drafted` tokens, so for commit the step ends before those.
  bool extend(int sequence, int end, int drafted = 0);
  // The same for a step that writes no state, and is never committed.
  bool extend_rows(int sequence, int end) { return allocate_up_to(sequence, end, 0); }

  // For the step last extended for. A State pool's has two pages: the state to read (kNoPage at position 0), and the
  // one to write.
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

  Occupancy occupancy() const;

  // Fails, saying how, if the books do not balance.
  void check() const;

 private:
  struct Pool {
    Retention retention;
    PagePool pages;
    PagePool host_pages;

    bool is_state() const { return retention.rule == Retention::Rule::State; }
    bool keeps_all() const { return retention.rule == Retention::Rule::All; }
    // The index of the first page that a token at `position` reads.
    int first_page(int position) const;
    // Whether a prompt needs the node's page to resume at `point`, or at the page's edge before it.
    bool resumes_from(const PrefixNode& node, int point) const;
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

    Key key_at(int position, Token token) const;
  };

  struct Hit {
    std::vector<PrefixNode*> path;  // a node for each page, of which the last may be used in part
    int length = 0;
  };

  // cache.cpp: an open sequence
  bool allocate_up_to(int sequence, int end, int states);
  void truncate(int pool, std::vector<PageId>& table, size_t size);
  void publish_tail(OpenSequence& open);
  void drop_past(OpenSequence& open);

  // resuming.cpp: opening one
  Hit match(const Prefix& prefix) const;
  Hit find(const Prefix& prefix) const;
  std::span<PrefixNode* const> sources(int pool, const Hit& hit) const;
  bool can_resume(const Hit& hit) const;
  bool has_room(const Hit& hit, int length) const;
  void hold_sources(const Hit& hit);
  void take_shared_pages(int pool, OpenSequence& open, const Hit& hit);
  void copy_last_page(OpenSequence& open, const PrefixNode& source);

  // eviction.cpp: making room
  PageId allocate(int pool);
  void mark_for_saving(PrefixNode& node, std::span<const int> resume_points) const;
  void save(int pool, PrefixNode& node);
  void forget(PrefixNode& leaf);
  void prune(PrefixNode* node);

  // check.cpp
  void check_sequence(const OpenSequence& open) const;
  void check_tree() const;

  std::vector<Pool> pools_;
  PrefixTree tree_;
  std::vector<OpenSequence> sequences_;
  PageMover& mover_;
};

}  // namespace sluice
