// Copies within the card, the copy of the status to the host, and collectives.

#include "Operation.h"

namespace ampc::runtime::cuda {
namespace {

class CopyOperation final : public Operation {
public:
  explicit CopyOperation(const Copy &copy) : copy(copy) {}

  void queue(const Frame &frame) override {
    if (frame.bases[copy.to.base])
      driver().cuMemcpyAsync(onDevice(frame[copy.to]),
                             onDevice(frame[copy.from]), copy.bytes,
                             frame.stream);
  }

private:
  const Copy &copy;
};

class PublishOperation final : public Operation {
public:
  PublishOperation(Card &card, Address status) : card(card), status(status) {}

  void queue(const Frame &frame) override {
    card.publish(frame[status], frame.stream);
  }

private:
  Card &card;
  Address status;
};

/// The host queues it on its own stream, so no graph can hold it.
template <typename Phase>
class CollectiveOperation final : public Operation {
public:
  CollectiveOperation(const Phase &phase, const Ranks &ranks)
      : phase(phase), ranks(ranks) {}

  void queue(const Frame &frame) override { ranks.run(phase, frame.bases); }

private:
  const Phase &phase;
  const Ranks &ranks;
};

} // namespace

std::unique_ptr<Operation> prepare(Card &, const Program &, const Copy &copy) {
  return std::make_unique<CopyOperation>(copy);
}

std::unique_ptr<Operation> prepare(Card &card, const Program &,
                                   const Publish &publish) {
  return std::make_unique<PublishOperation>(card, publish.status);
}

std::unique_ptr<Operation> prepare(Card &card, const Program &,
                                   const SumPhase &phase) {
  return std::make_unique<CollectiveOperation<SumPhase>>(phase, card.ranks);
}

std::unique_ptr<Operation> prepare(Card &card, const Program &,
                                   const ExchangePhase &phase) {
  return std::make_unique<CollectiveOperation<ExchangePhase>>(phase,
                                                              card.ranks);
}

} // namespace ampc::runtime::cuda
