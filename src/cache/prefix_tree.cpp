#include "cache/prefix_tree.h"

#include <algorithm>
#include <iterator>

namespace sluice {
namespace {

auto place_of(const PrefixNode& parent, std::span<const Key> keys) {
  return std::ranges::partition_point(
      parent.children, [&](const auto& child) { return std::ranges::lexicographical_compare(child->keys, keys); });
}

}  // namespace

// Without recursion: a context of a million tokens is a chain of 16,384 nodes.
PrefixTree::~PrefixTree() {
  std::vector<std::unique_ptr<PrefixNode>> doomed;
  for (auto& [owner, root] : roots_) std::ranges::move(root.children, std::back_inserter(doomed));
  while (!doomed.empty()) {
    const std::unique_ptr<PrefixNode> node = std::move(doomed.back());
    doomed.pop_back();
    std::ranges::move(node->children, std::back_inserter(doomed));
  }
}

PrefixNode& PrefixTree::root(std::string_view owner) {
  auto& [name, root] = *roots_.try_emplace(std::string(owner)).first;
  root.owner = name;
  return root;
}

const PrefixNode* PrefixTree::find_root(std::string_view owner) const {
  const auto found = roots_.find(owner);
  return found == roots_.end() ? nullptr : &found->second;
}

std::vector<const PrefixNode*> PrefixTree::roots() const {
  std::vector<const PrefixNode*> all;
  for (const auto& [owner, root] : roots_) all.push_back(&root);
  return all;
}

PrefixTree::Match PrefixTree::closest_child(const PrefixNode& parent, std::span<const Key> keys) {
  Match best;
  const auto consider = [&](PrefixNode& child) {
    const auto length = static_cast<int>(std::ranges::mismatch(keys, child.keys).in1 - keys.begin());
    if (length > best.length) best = {&child, length};
  };
  // In sorted order, the longest shared prefix is a neighbour's.
  const auto after = place_of(parent, keys);
  if (after != parent.children.end()) consider(**after);
  if (after != parent.children.begin()) consider(**std::prev(after));
  return best;
}

PrefixNode& PrefixTree::add(PrefixNode& parent, std::span<const Key> keys, size_t pools) {
  auto node = std::make_unique<PrefixNode>();
  node->parent = &parent;
  node->begin = parent.end();
  node->keys.assign(keys.begin(), keys.end());
  node->pages.resize(pools);
  media_.hold(keys);
  return **parent.children.insert(place_of(parent, keys), std::move(node));
}

void PrefixTree::remove(const PrefixNode& leaf) {
  if (leaf.parent == nullptr) {
    roots_.erase(roots_.find(static_cast<const Root&>(leaf).owner));
    return;
  }
  media_.release(leaf.keys);
  leaf.parent->children.erase(place_of(*leaf.parent, leaf.keys));
}

}  // namespace sluice
