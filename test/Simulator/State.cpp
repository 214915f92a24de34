#include "State.h"
#include "Driver/Streams.h"

#include <cstdio>
#include <map>
#include <mutex>

using namespace sim;

namespace {

struct State {
  std::recursive_mutex mutex;
  std::map<std::string, int64_t> variables;
  std::vector<KernelLaunch> launches;
  std::string message;
  /// The status that `message` explains.
  CUresult explained = CUDA_SUCCESS;
  CUresult sticky = CUDA_SUCCESS;
};

} // namespace

/// Never destroyed, since a host may release handles as it exits.
static State &state() {
  static State &state = *new State;
  return state;
}

Lock::Lock() { state().mutex.lock(); }
Lock::~Lock() { state().mutex.unlock(); }

static int64_t firstValue(const std::string &name) {
  return name == "devices"             ? 2
         : name == "capability"        ? 90
         : name.starts_with("largest") ? INT64_MAX
                                       : 0;
}

int64_t &sim::variable(const std::string &name) {
  Lock lock;
  return state().variables.try_emplace(name, firstValue(name)).first->second;
}

void sim::count(const std::string &name, int64_t change) {
  Lock lock;
  variable(name) += change;
}

void sim::reset() {
  Lock lock;
  dropQueuedWork();
  for (auto &[name, value] : state().variables)
    if (name != "liveHandles" && name != "contextDepth")
      value = firstValue(name);
  editPtx = nullptr;
  state().launches.clear();
  state().message.clear();
  state().explained = state().sticky = CUDA_SUCCESS;
}

const std::string &sim::lastMessage() { return state().message; }
std::vector<KernelLaunch> &sim::launches() { return state().launches; }
CUresult &sim::stickyError() { return state().sticky; }

std::vector<int> &sim::contexts() {
  thread_local std::vector<int> stack;
  return stack;
}

int sim::currentDevice() { return contexts().empty() ? -1 : contexts().back(); }

bool sim::failsNow() {
  int64_t &left = variable("failIn");
  if (left <= 0)
    return false;
  return --left == 0;
}

/// cuda.h renames some functions, as cuMemAlloc to cuMemAlloc_v2.
static std::string plainName(std::string_view name) {
  return std::string(name.substr(0, name.find("_v")));
}

int sim::countCall(std::string_view name, int general) {
  Lock lock;
  ++variable("calls:" + plainName(name));
  return general && failsNow() ? general
                               : int(variable("fail:" + plainName(name)));
}

void sim::explain(const std::string &message) {
  Lock lock;
  // What follows from a fault must not hide it.
  if (state().sticky)
    return;
  state().message = message;
  state().explained = CUDA_SUCCESS;
  std::fprintf(stderr, "simulator: %s\n", message.c_str());
}

CUresult sim::report(const Fault &fault) {
  if (!state().sticky && *fault.what()) {
    explain(fault.what());
    state().explained = fault.status;
  }
  return fault.status;
}

const char *sim::describe(CUresult status) {
  if (status == CUDA_SUCCESS)
    return "no error";
  if (status == state().explained)
    return state().message.c_str();
  return status == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
                                            : "simulated failure";
}

CUresult sim::call(std::string_view name, Needs needs,
                   const std::function<void()> &body) {
  Lock lock;
  if (needs != Needs::ContextToQueue)
    if (int status = countCall(
            name, needs == Needs::ContextToRelease ? 0 : CUDA_ERROR_UNKNOWN))
      return CUresult(status);
  if (needs == Needs::Context && stickyError())
    return stickyError();
  try {
    require(needs == Needs::Nothing || currentDevice() >= 0,
            CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    body();
  } catch (const Fault &fault) {
    // A fault with no text is an answer, such as "not ready".
    return report(*fault.what() ? Fault(plainName(name) + ": " + fault.what(),
                                        fault.status)
                                : fault);
  }
  return needs == Needs::Nothing ? CUDA_SUCCESS : stickyError();
}
