#pragma once

#include <iostream>
#include <mutex>
#include <streambuf>

namespace shardrun::comm {

/// Drops what this thread writes to std::cout while it lives. Other threads' output passes.
class MutedCout {
 public:
  MutedCout() {
    static Filter filter;
    const std::lock_guard lock(mutex_);
    muted_ = true;
    if (muted_threads_++ > 0) return;
    real_ = std::cout.rdbuf();
    std::cout.rdbuf(&filter);
  }
  MutedCout(const MutedCout&) = delete;
  MutedCout& operator=(const MutedCout&) = delete;
  ~MutedCout() {
    const std::lock_guard lock(mutex_);
    muted_ = false;
    if (--muted_threads_ == 0) std::cout.rdbuf(real_);
  }

 private:
  class Filter final : public std::streambuf {
    static bool drops() { return muted_ || real_ == nullptr; }
    int sync() override { return drops() ? 0 : real_->pubsync(); }
    int_type overflow(int_type letter) override {
      if (drops() || letter == traits_type::eof()) return traits_type::not_eof(letter);
      return real_->sputc(traits_type::to_char_type(letter));
    }
  };

  static inline thread_local bool muted_ = false;
  static inline std::mutex mutex_;
  static inline int muted_threads_ = 0;
  static inline std::streambuf* real_ = nullptr;
};

}  // namespace shardrun::comm
