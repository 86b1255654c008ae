#pragma once

#include <functional>
#include <vector>

#include "base/fd.h"
#include "base/locked.h"

namespace forkd::snapshot {

class PageLoop;

// How other threads reach the page server's. It outlives the server if an image or a watch does.
class Mailbox {
 public:
  using Letter = std::function<void(PageLoop&)>;

  Mailbox();

  // Readable when there is something to do.
  int fd() const { return event_.get(); }
  void wake() const;
  // False if the server has stopped.
  bool post(Letter letter);

  std::vector<Letter> take();
  void close();
  bool closed() { return contents_.lock()->closed; }

 private:
  struct Contents {
    std::vector<Letter> letters;
    bool closed = false;
  };

  Fd event_;
  Locked<Contents> contents_;
};

}  // namespace forkd::snapshot
