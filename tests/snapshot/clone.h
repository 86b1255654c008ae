#pragma once

#include <cstdint>
#include <future>

#include "snapshot/store/page_server.h"
#include "tests/snapshot/contents.h"
#include "tests/support/eventually.h"

namespace forkd::test {

// A process that treats an image as a VMM does, and touches its pages on request, without a VM.
class Clone {
 public:
  enum class Start : uint8_t { registered, unregistered };

  Clone(snapshot::PageServer& server, const std::shared_ptr<const snapshot::MemoryImage>& image,
        Start start = Start::registered);
  Clone(const Clone&) = delete;
  Clone& operator=(const Clone&) = delete;
  ~Clone();

  void register_regions() { call(Action::register_regions, 0, 0); }
  // Makes the page just beyond the guest's memory fault too.
  void register_beyond() { call(Action::register_beyond, 0, 0); }
  void scribble(uint32_t first, uint32_t count) { call(Action::scribble, first, count); }
  void discard(uint32_t first, uint32_t count) { call(Action::discard, first, count); }

  bool sees(const Seeds& expected, uint32_t first, uint32_t count);
  bool sees(const Seeds& expected) { return sees(expected, 0, pages_); }
  // The two halves of sees().
  void begin_reading(uint32_t first, uint32_t count) { send(Action::hash, first, count); }
  bool has_read(const Seeds& expected, uint32_t first, uint32_t count);
  // Whether it sleeps in a page fault.
  bool waits_for_a_page() const;

  uint32_t mapped_pages(uint32_t first, uint32_t count) const;
  uint32_t private_pages(uint32_t first, uint32_t count) const;
  bool is_registered() const;
  // Waits for the page server to report one.
  Error failure();

 private:
  enum class Action : uint32_t { register_regions, register_beyond, hash, scribble, discard };
  struct Request {
    Action action;
    uint32_t first;
    uint32_t count;
  };

  static void obey(int socket, const snapshot::MemoryImage& image, uint32_t pages);
  void send(Action action, uint32_t first, uint32_t count);
  uint64_t receive();
  void call(Action action, uint32_t first, uint32_t count);
  uint32_t count_pages(uint32_t first, uint32_t count, uint64_t mask, uint64_t wanted) const;

  uint32_t pages_;
  pid_t pid_ = -1;
  Fd socket_;
  Fd userfaultfd_;
  std::promise<Error> failure_;
  snapshot::Watch watch_;
};

}  // namespace forkd::test
