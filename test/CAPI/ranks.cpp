// Two ranks as threads, which sum and exchange through shared memory.

#include "Linear.h"

#include <barrier>
#include <filesystem>
#include <thread>

static const char *const kSgd = "amp.optimizer @opt sgd {lr = 0.1}";

namespace {
struct Meeting {
  void add(int rank, ampc_sum &sum) {
    offered[rank].assign(sum.data, sum.data + sum.count);
    barrier.arrive_and_wait();
    std::ranges::transform(offered[0], offered[1], sum.data, std::plus());
    barrier.arrive_and_wait();
    sum.succeeded = 1;
  }

  void exchange(int rank, ampc_exchange &exchange) {
    bool gathers = exchange.kind == AMPC_ALL_GATHER;
    for (ampc_shard shard : std::span(exchange.shards, exchange.shard_count)) {
      EXPECT(shard.type == AMPC_F32);
      auto *whole = static_cast<float *>(shard.whole);
      auto *part = static_cast<float *>(shard.part);
      if (gathers) {
        std::fill_n(whole, 2 * shard.count, 0.0F);
        std::copy_n(part, shard.count, whole + rank * shard.count);
      }
      ampc_sum sum{whole, 2 * shard.count, 0};
      add(rank, sum);
      std::copy_n(whole + rank * shard.count, shard.count, part);
    }
    exchange.succeeded = 1;
  }

  std::barrier<> barrier{2};
  std::array<std::vector<float>, 2> offered;
};

struct Rank {
  Rank(Meeting &meeting, int number, int64_t rows,
       const std::string &options = "")
      : meeting(meeting), number(number), batch(rows, number),
        program(compile(
            linearStep(rows, kSgd),
            ("opt-level=O0 ranks=2 rank=" + std::to_string(number) + options)
                .c_str())) {
    check(ampc_trainer_load(trainer.get(), program.get()));
    writeWeights(trainer, someWeights(1));
  }

  void connect() {
    ampc_ranks ranks{this, [](void *, ampc_sum *sum) { sum->succeeded = 1; },
                     [](void *context, ampc_sum *sum) {
                       auto *self = static_cast<Rank *>(context);
                       self->meeting.add(self->number, *sum);
                     }};
    check(ampc_trainer_set_ranks(trainer.get(), &ranks));
  }

  void connectExchanges() {
    ampc_exchanges exchanges{
        this, [](void *, ampc_exchange *exchange) { exchange->succeeded = 1; },
        [](void *context, ampc_exchange *exchange) {
          auto *self = static_cast<Rank *>(context);
          self->meeting.exchange(self->number, *exchange);
        }};
    check(ampc_trainer_set_exchanges(trainer.get(), &exchanges));
  }

  Meeting &meeting;
  int number;
  Batch batch;
  ProgramHandle program;
  TrainerHandle trainer = createTrainer();
};
} // namespace

static void testMeanGradient(const std::string &options) {
  Meeting meeting;
  Rank first(meeting, 0, 5, options), second(meeting, 1, 2, options);
  EXPECT(ampc_program_sum_signature(first.program.get()) ==
         ampc_program_sum_signature(second.program.get()));
  auto train = [](Rank &rank) {
    rank.connect();
    rank.connectExchanges();
    EXPECT(rank.batch.step(rank.trainer, rank.program.get()).applied);
  };
  std::thread other(train, std::ref(second));
  train(first);
  other.join();

  Weights expected = someWeights(1);
  for (const Rank *rank : {&first, &second})
    rank->batch.descend(someWeights(1), 0.1F / 2, expected);
  EXPECT(isClose(readWeights(first.trainer), expected, 1e-5F));
  EXPECT(readWeights(first.trainer) == readWeights(second.trainer));
}

static void testOneRanksNaNSkipsAll() {
  Meeting meeting;
  Rank first(meeting, 0, 5), second(meeting, 1, 2);
  second.batch.x[0] = NAN;
  auto train = [](Rank &rank) {
    rank.connect();
    EXPECT(rank.batch.step(rank.trainer, rank.program.get()).skipped);
    ampc_symptom symptom = AMPC_HEALTHY;
    check(ampc_trainer_symptom(rank.trainer.get(), &symptom));
    EXPECT(symptom == AMPC_FORWARD_NOT_FINITE);
  };
  std::thread other(train, std::ref(second));
  train(first);
  other.join();
}

static void testFailuresChangeNothing() {
  Meeting meeting;
  Rank rank(meeting, 0, 5);
  auto failure = [&] {
    return messageOf(rank.batch.queue(rank.trainer, rank.program.get()));
  };
  EXPECT(failure().ends_with("call ampc_trainer_set_ranks first"));
  auto refuse = [](void *, ampc_sum *) {};
  ampc_ranks broken{nullptr, refuse, refuse};
  check(ampc_trainer_set_ranks(rank.trainer.get(), &broken));
  EXPECT(failure().starts_with("a sum over the ranks failed"));
  EXPECT(readWeights(rank.trainer) == someWeights(1));
  int64_t counter = -1;
  check(ampc_trainer_read(rank.trainer.get(), "amp:counter", &counter,
                          sizeof(counter)));
  EXPECT(counter == 0);
}

static void testAShardIsOneRanks() {
  Meeting meeting;
  Rank first(meeting, 0, 5, " shard=true"),
      second(meeting, 1, 5, " shard=true");
  first.connect();
  EXPECT(messageOf(first.batch.queue(first.trainer, first.program.get()))
             .ends_with("call ampc_trainer_set_exchanges first"));
  const char *path = "shard.safetensors";
  check(ampc_trainer_save(first.trainer.get(), first.program.get(), path,
                          nullptr, 0));
  check(ampc_trainer_restore(first.trainer.get(), first.program.get(), path));
  EXPECT(messageOf(ampc_trainer_restore(second.trainer.get(),
                                        second.program.get(), path))
             .ends_with("holds the part of rank 0 of 2, and not the part of "
                        "rank 1 of 2"));
  std::filesystem::remove(path);
}

int main() {
  testMeanGradient("");
  testMeanGradient(" shard=true");
  testAShardIsOneRanks();
  testOneRanksNaNSkipsAll();
  testFailuresChangeNothing();
  EXPECT(ampc_program_sum_signature(compile(linearStep(5, kSgd), "").get()) ==
         0);
}
