#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <unordered_map>
#include <utility>
#include <vector>

namespace dtensor_rules {

using CacheKey = std::vector<int64_t>;

// Holds the most recently used values, up to a number of entries and a total length of their keys:
// a plan over a thousand tensors counts for more than a plan over two.
template <typename Value>
class LruCache {
 public:
  LruCache(size_t max_entries, size_t max_key_words)
      : max_entries_(max_entries), max_key_words_(max_key_words) {}

  // The pointer holds until the next insert or clear.
  Value* find(const CacheKey& key) {
    const auto found = index_.find(&key);
    if (found == index_.end()) {
      return nullptr;
    }
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->second;
  }

  // Keeps the old value if there is one.
  void insert(CacheKey key, Value value) {
    if (find(key) != nullptr) {
      return;
    }
    key_words_ += key.size();
    entries_.emplace_front(std::move(key), std::move(value));
    index_.emplace(&entries_.front().first, entries_.begin());
    // Destructors may use the cache, so they run once it is consistent again.
    Entries evicted;
    while (entries_.size() > max_entries_ || (key_words_ > max_key_words_ && entries_.size() > 1)) {
      key_words_ -= entries_.back().first.size();
      index_.erase(&entries_.back().first);
      evicted.splice(evicted.end(), entries_, std::prev(entries_.end()));
    }
  }

  void clear() {
    index_.clear();
    key_words_ = 0;
    Entries evicted;
    evicted.swap(entries_);
  }

  [[nodiscard]] size_t size() const { return entries_.size(); }

 private:
  using Entries = std::list<std::pair<CacheKey, Value>>;

  struct Hash {
    size_t operator()(const CacheKey* key) const {
      uint64_t hash = 0;
      for (const int64_t word : *key) {
        hash = (hash ^ static_cast<uint64_t>(word)) * 0x9E3779B97F4A7C15ULL;
        hash ^= hash >> 29U;
      }
      return hash;
    }
  };

  struct Equal {
    bool operator()(const CacheKey* a, const CacheKey* b) const { return *a == *b; }
  };

  size_t max_entries_;
  size_t max_key_words_;
  size_t key_words_ = 0;
  Entries entries_;  // most recent first
  std::unordered_map<const CacheKey*, typename Entries::iterator, Hash, Equal> index_;
};

}  // namespace dtensor_rules
