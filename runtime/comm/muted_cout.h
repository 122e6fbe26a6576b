#pragma once

#include <iostream>
#include <mutex>
#include <streambuf>

namespace shardrun::comm {

/// Drops what this thread writes to std::cout while it lives. Other threads' output passes.
class MutedCout {
 public:
  MutedCout() { filter().mute(); }
  MutedCout(const MutedCout&) = delete;
  MutedCout& operator=(const MutedCout&) = delete;
  ~MutedCout() { filter().unmute(); }

 private:
  class Filter final : public std::streambuf {
   public:
    void mute() {
      const std::lock_guard lock(mutex_);
      muted_ = true;
      if (muted_threads_++ > 0) return;
      real_ = std::cout.rdbuf();
      std::cout.rdbuf(this);
    }

    void unmute() {
      const std::lock_guard lock(mutex_);
      muted_ = false;
      if (--muted_threads_ == 0) std::cout.rdbuf(real_);
    }

   private:
    bool drops() const { return muted_ || real_ == nullptr; }
    int sync() override { return drops() ? 0 : real_->pubsync(); }
    int_type overflow(int_type letter) override {
      if (drops() || letter == traits_type::eof()) return traits_type::not_eof(letter);
      return real_->sputc(traits_type::to_char_type(letter));
    }

    static inline thread_local bool muted_ = false;
    std::mutex mutex_;
    int muted_threads_ = 0;
    std::streambuf* real_ = nullptr;
  };

  static Filter& filter() {
    static Filter only;
    return only;
  }
};

}  // namespace shardrun::comm
