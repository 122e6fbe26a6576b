#include <cstdio>
#include <cstdlib>
#include <new>

#include <c10/util/Exception.h>

#include "runtime/base/error.h"
#include "worker/control/rejoin.h"
#include "worker/train/commands.h"
#include "worker/train/python_process.h"
#include "worker/train/training_rank.h"

namespace shardrun::worker {
namespace {

std::string out_of_memory(const TrainingRank& rank, std::string_view detail) {
  if (rank.memory_table.empty()) return std::string(detail);
  return fmt::format("out of memory, against this prediction:\n{}\n{}", rank.memory_table, detail);
}

/// Returns the exit code.
int report_error(Control& control, std::string_view message) {
  // LibTorch has no exception of its own for this, and advises a call that a job cannot make.
  const std::size_t refusal = message.find(" does not have a deterministic implementation");
  if (refusal == std::string_view::npos) {
    control.fail(Failure::kError, std::string(message));
    return 1;
  }
  control.fail(Failure::kBadInput,
               fmt::format("{} does not repeat its results on a GPU, as full_determinism and verify require; "
                           "train without full_determinism, or use --device cpu",
                           message.substr(0, refusal)));
  return 2;
}

/// All ranks find at the same point that the model needs Python, before they have changed anything.
void start_here_or_in_python(TrainingRank& rank) {
  try {
    start_up(rank);
  } catch (const hosted::NeedsPython&) {
    PythonProcess python({"job"});
    rank.leave(std::nullopt, {});
    prepare_to_rejoin(rank.control);
    python.become();
  }
}

/// Returns the exit code.
int run_and_report(TrainingRank& rank) {
  Control& control = rank.control;
  try {
    start_here_or_in_python(rank);
    std::optional<Results> results = Results{};
    if (control.assignment().command == Command::kVerify) {
      verify(rank);
    } else {
      results = train(rank);
    }
    rank.leave(results ? Outcome::kSucceeded : Outcome::kStopped, results.value_or(Results{}));
    return 0;
  } catch (const InputError& error) {
    control.fail(Failure::kBadInput, error.what());
    return 2;
  } catch (const PeerError& error) {
    control.fail(Failure::kLostPeer, error.what());
  } catch (const c10::OutOfMemoryError& error) {
    control.fail(Failure::kError, out_of_memory(rank, error.what_without_backtrace()));
  } catch (const std::bad_alloc&) {
    control.fail(Failure::kError,
                 out_of_memory(rank, "out of host memory: the system refused an allocation"));
  } catch (const c10::Error& error) {
    std::fputs(error.what(), stderr);
    return report_error(control, error.what_without_backtrace());
  } catch (const std::exception& error) {
    return report_error(control, error.what());
  }
  return 1;
}

}  // namespace

void job_command() {
  const std::unique_ptr<Control> control = join_job();
  TrainingRank rank(*control);
  const int code = run_and_report(rank);
  // No destructors: NCCL's can wait for a peer that is gone, and the system frees everything faster.
  std::fflush(nullptr);
  std::_Exit(code);
}

}  // namespace shardrun::worker
