// Turns a stray access by queued work into the fatal status that a GPU would give.
#include <setjmp.h>
#include <signal.h>

#include "emulator.h"

namespace {

thread_local sigjmp_buf *way_out;
struct sigaction usual_action;

void on_segmentation_fault(int) {
    if (way_out) fault(CUDA_ERROR_ILLEGAL_ADDRESS, "queued work touched memory that it may not");
    sigaction(SIGSEGV, &usual_action, nullptr);  // it was another thread's, which now faults again
}

}  // namespace

void run_guarded(const Body &work) {
    struct sigaction action = {};
    action.sa_handler = on_segmentation_fault;
    sigaction(SIGSEGV, &action, &usual_action);
    sigjmp_buf jump;
    way_out = &jump;
    if (!sigsetjmp(jump, true)) work();
    way_out = nullptr;
    sigaction(SIGSEGV, &usual_action, nullptr);
}

void fault(int status, const char *why) {
    poison(CUresult(status), why);
    siglongjmp(*way_out, true);
}
