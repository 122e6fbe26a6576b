// The worker as a library, which a Python process runs; see Note [Hosted models].

#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/program.h"
#include "runtime/hosted/python_call.h"
#include "worker/train/commands.h"

/// `words` are the command line of the worker that Python has replaced. Returns the exit code.
extern "C" int shardrun_run_worker(const std::vector<std::string>& words,
                                   const shardrun::hosted::Python& python) {
  using namespace shardrun;
  try {
    set_program_path(words.at(0));
    hosted::set_python(python);
    if (words.at(1) == "job") worker::job_command();
    return worker::plan_command({words.begin() + 2, words.end()});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
  }
}
