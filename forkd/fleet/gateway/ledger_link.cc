#include "forkd/fleet/gateway/ledger_link.h"

#include "base/error.h"

namespace forkd::fleet {

Task<std::optional<proto::LedgerReply>> LedgerLink::ask(proto::LedgerRequest request) {
  std::optional<proto::LedgerReply> reply;
  try {
    uint64_t number = 0;
    {
      const auto permit = co_await writer_.acquire();
      co_await stream_.write_frame(request.SerializeAsString());
      number = asked_++;
    }
    // Answers come in order, and each task reads its own.
    while (answered_ != number) co_await answer_read_.wait();
    const OnExit next([this] {
      ++answered_;
      answer_read_.notify_all();
    });
    const std::string_view frame = co_await stream_.read_frame();
    if (!reply.emplace().ParseFromArray(frame.data(), static_cast<int>(frame.size()))) {
      fail(ErrorCode::unavailable, "the ledger's answer is malformed");
    }
  } catch (const Error&) {
    broken_ = true;
    stream_.cut();
    reply.reset();
  }
  co_return reply;
}

}  // namespace forkd::fleet
